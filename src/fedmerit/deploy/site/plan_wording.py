"""A plan in plain words, written at the site from the very fields that it enforces.

Every name and remark that the analyst chose is quoted, so that none can pass for the site's words.
"""

from collections.abc import Iterable, Iterator

from fedmerit.core.errors import quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import by_site
from fedmerit.data.harmonising import name_key
from fedmerit.data.settings import READING_OPTIONS, Dialect
from fedmerit.deploy.messages import every_query
from fedmerit.deploy.plan import ID_LENGTH, StudyPlan, Training
from fedmerit.deploy.site.policy import OPTIONAL_IF_MASKED, Policy
from fedmerit.deploy.site.studies import Proposal
from fedmerit.federation.settings import LONGEST_PURPOSE
from fedmerit.models.registry import FAMILIES, family_named
from fedmerit.payouts.terms import MONEY, Terms, split_entry

# A study may overrun its epsilon by this factor, for steps that are repeated after an interruption.
REPEAT_ALLOWANCE = 1.25
BEYOND_THE_RULE = (
    "Only --epsilon protects a person from what the model and its scores reveal, from being singled out by "
    "several inputs together or by their weight in the model, and from an analyst who changes the software."
)
LEAVES = "What will leave this site"
DECLARATION = (
    "By approving, this site signs that the rows in its file are real and its own: none is invented, "
    "copied from another site, or changed to raise its pay. Its statement will say so."
)
_PARTS = {
    "base": "equally",
    "rows": "by rows",
    "merit": "by contribution",
    "fairness": "for narrowing the gap between groups",
    "coverage": "for the rows of each group",
}
_BEFORE_TRAINING = {
    *("describe", "summarise", "quantiles", "prepare", "sum", "align", "join", "audit", "predict")
}
_NOT_INSTALLED = "which no package at this site adds. Install the one that does before approving"


class Section(Frozen):
    title: str
    lines: tuple[str, ...]


def plain_words(proposal: Proposal, policy: Policy) -> tuple[Section, ...]:
    plan, site = proposal.plan, proposal.site
    parts = {
        "Who asks": _who(plan, site),
        "Why": _why(plan),
        "Columns": _columns(proposal),
        "Rows": _rows(plan),
        "Model": _model(plan),
        LEAVES: _leaves(plan, policy),
        "Payment": _payment(plan, site),
        "What this site declares": [DECLARATION] * plan.attests,
        "What comes back": _returns(plan),
        "Where this site's policy is stricter": _conflicts(plan, policy, site),
    }
    sections = (Section(title=title, lines=tuple(lines)) for title, lines in parts.items())
    return tuple(section for section in sections if section.lines)


def _q(text: str) -> str:
    """Never shortened: the officer must see all that is approved."""
    return quoted(text, max(len(text), LONGEST_PURPOSE))


def _all(names: Iterable[str]) -> str:
    return ", ".join(map(_q, names))


def _who(plan: StudyPlan, site: str) -> Iterator[str]:
    name = f"gives the name {_q(plan.analyst)}" if plan.analyst else "gives no name"
    yield f"The holder of the consortium's analyst kit, who {name} and calls the study {_q(plan.name)}."
    if others := [other for other in plan.sites if other != site]:
        yield f"Also invited: {_all(others)}. The study may go on without some of them."


def _why(plan: StudyPlan) -> Iterator[str]:
    if plan.amends:
        yield f"To pay anew for the finished study {plan.amends[:ID_LENGTH]}. This replaces earlier payments."
    if plan.purpose:
        yield f"In the analyst's own words, which this site cannot check: {_q(plan.purpose)}"
    elif not plan.amends:
        yield "The analyst gives no reason."


def _columns(proposal: Proposal) -> Iterator[str]:
    plan, site, columns = proposal.plan, proposal.site, proposal.plan.columns
    if not plan.requests:
        return
    if proposal.file_sha256:
        yield f"From {_q(proposal.file)} as it is now. A changed file needs a new approval."
    if proposal.problem:
        yield f"The file cannot be read as the plan says: {proposal.problem}"
    for part, name in (
        ("Label", columns.label),
        ("Time to the event", columns.time),
        ("The date on which follow-up began", plan.selection.start),
        ("Observed from", plan.selection.entry),
        ("To keep a person's rows together", columns.person),
        ("To match people with the other parties", columns.ids.get(site)),
        ("Decisions to audit", columns.prediction),
    ):
        if name is not None:
            yield f"{part}: {_q(name)}."
    if proposal.columns is not None:
        used = [name for name in proposal.columns if columns.is_input(site, name_key(name))]
        yield f"Inputs: {_all(used) or 'none'}."
    elif columns.keep:
        yield f"Inputs: {_all(n for n in columns.keep if columns.is_input(site, name_key(n)))}."
    else:
        apart = f", apart from {_all(columns.drop)}" if columns.drop else ""
        yield f"Inputs: every other column that the policy shows{apart}."
    if plan.selection.derived:
        yield f"Computed from its columns: {_all(plan.selection.derived)}. Those columns are summarised too."
    if plan.threshold is not None:
        yield f"A score of {plan.threshold:g} or more counts as a positive decision."
    if columns.sensitive:
        yield f"Sensitive groups: {_all(columns.sensitive)}."
    yield from _reading(plan.reading.get(site, Dialect()))


def _reading(dialect: Dialect) -> Iterator[str]:
    if dialect.columns:
        yield (
            f"The analyst names the file's columns, in this order: {_all(dialect.columns)}. Check "
            "that each name fits what that column holds."
        )
    given = {name: value for name in READING_OPTIONS[1:] if (value := getattr(dialect, name))}
    if told := [f"{n} {_q(v) if isinstance(v, str) else _all(v)}" for n, v in given.items()]:
        yield f"The file is read with: {'; '.join(told)}."
    for own in dialect.changes:
        codes = ", ".join(f"{_q(old)} as {_q(new) if new else 'missing'}" for old, new in own.codes)
        yield {
            "rename": f"The column {_q(own.column)} is called {_q(own.name)}.",
            "recode": f"In {_q(own.column)}, it reads {codes}.",
            "scale": f"The numbers in {_q(own.column)} are multiplied by {own.factor:.10g}.",
        }[own.option]


def _rows(plan: StudyPlan) -> Iterator[str]:
    if where := plan.selection.where:
        yield f"Only those that meet this filter: {_q(where)}. It reads those columns, inputs or not."
    if where and not plan.privacy:
        yield "Whether a filter sets too few people apart does show. Decline one that is aimed at someone."
    if by := plan.estimation.by:
        yield f"The model is also fitted in each subgroup of {_q(by)} that has enough people."


def _model(plan: StudyPlan) -> Iterator[str]:
    if not plan.trainings:
        if "predict" in plan.requests:
            yield "None is trained. A finished one is applied."
        elif plan.requests:
            yield "None."
        return
    if _trains(plan):
        yield from dict.fromkeys(_training(own, plan.holdout > 0) for own in plan.trainings)
    else:
        yield "None is trained. The rows are only made ready for one."
    if plan.vertical:
        yield f"Parties hold different columns about the same people. Protocol: {plan.vertical}."
    if plan.topology == "peers":
        yield "Each site trains a model of its own, and mixes it with its neighbours'."
    seeds = f"{'seeds' if len(plan.seeds) > 1 else 'seed'} {', '.join(map(str, plan.seeds))}"
    asked, later = plan.estimation, plan.selection.holdout_after
    held = f"The rows after {_q(later)}" if later else f"{plan.holdout * 100:g}% of the rows"
    yield f"{held} are held out for scoring; {seeds}."
    lines = {
        f"Its terms: {_q(asked.formula or '')}.": asked.formula,
        f"Events that compete, and get a fit of their own: {_all(asked.competing)}.": asked.competing,
        "Each site gets a random intercept.": asked.is_random,
        "Standard errors take each site as one cluster.": asked.clusters_sites,
        "For a regression, this site imputes its missing inputs, and keeps the draws.": asked.imputes,
        f"It is trained {plan.repeats} times.": plan.repeats > 1,
        "The training rows are split again with each seed, to compare candidates.": plan.trials,
        "A model is also fitted or scored on every row, held out or not.": plan.every_row,
        "Models are also trained on a random part of the training rows.": plan.subsets,
        "If it is clearly better without some site, it is trained again and delivered so.": plan.leaves_out,
        "Rows with a missing input are left out.": plan.complete_cases,
    }
    yield from (line for line, applies in lines.items() if applies)


def _trains(plan: StudyPlan) -> bool:
    return not set(plan.requests) <= _BEFORE_TRAINING


def _training(training: Training, holds_out: bool) -> str:
    spec = training.model
    if ":" not in spec.name and spec.name not in FAMILIES:
        return f"The model {_q(spec.name)}, {_NOT_INSTALLED}."
    family = family_named(spec.name)
    words = f"{family.title} ({_q(spec.name)}). {family.meaning}"
    details = {
        f"hidden layers of {', '.join(map(str, spec.hidden))} {spec.activation} units": spec.hidden,
        f"dropout {spec.dropout:g}": spec.dropout,
        "a random start": spec.init == "kaiming",
        f"the {spec.family} family": spec.family,
        "an intercept for each site": spec.sites,
        f"cross-validation in {spec.folds} folds{' if held-out rows will not do' * holds_out}": spec.folds,
        f"up to {spec.trees} trees of depth {spec.depth}": spec.trees,
    }
    if shape := ", ".join(text for text, applies in details.items() if applies):
        words += f" With {shape}."
    if training.batch_size is None:
        return words
    rate = f"a step of {training.learning_rate:g}" if training.learning_rate else "a varying step"
    passes = f"{training.epochs} {'passes' if training.epochs > 1 else 'pass'}"
    return (
        f"{words} Up to {training.rounds} rounds, each of up to {passes} over the rows, "
        f"in batches of {training.batch_size} with {rate}."
    )


def _leaves(plan: StudyPlan, policy: Policy) -> Iterator[str]:
    if not plan.requests:
        yield "Only its signature. No row is read."
        return
    least = max(plan.min_count, policy.min_count)
    yield f"Here the smallest count is {least}: that many people are enough, and fewer are too few."
    yield from (query.sentence() for query in every_query().values() if plan.asks(query))
    if plan.secure_aggregation:
        yield (
            "Secure aggregation: models, sums and scores leave only inside totals over at least three "
            "sites. The file's description, its numbers of rows, the names of its categories and its "
            "own figures leave openly."
        )
    if privacy := plan.privacy:
        yield (
            f"Differential privacy: of all this, only the file's name and header leave without noise. "
            f"Epsilon is {privacy.epsilon:g} at delta {privacy.delta:g}, or at most "
            f"{privacy.epsilon * REPEAT_ALLOWANCE:g} if steps are repeated after an interruption."
        )
    if plan.counts_epsilon:
        yield f"Each noised table of counts has an epsilon of up to {plan.counts_epsilon:g}."
    if plan.label_epsilon:
        yield f"The training labels are randomised first, with epsilon {plan.label_epsilon:g}."
    if _trains(plan) and not plan.privacy:
        yield BEYOND_THE_RULE


def _payment(plan: StudyPlan, site: str) -> Iterator[str]:
    if plan.model_reward:
        yield f"The analyst will reward each site with a model of its own, by {_q(plan.model_reward)}."
    if plan.payment is None:
        yield "No money is promised."
        return
    yield from _terms(plan.payment, site)
    if plan.is_recorded:
        yield (
            "To check their payouts, the other sites get this site's contribution, rows and costs "
            "without its name. Among few sites they can tell whose these are."
        )


def _terms(terms: Terms, site: str) -> Iterator[str]:
    def money(amount: str) -> str:
        return " ".join(map(_figure, filter(None, (amount, terms.currency))))

    budgets = " + ".join(map(money, terms.budgets))
    pool = budgets or (money(terms.pool) if terms.pool else "An amount that is not yet fixed")
    shared = f"{pool} is shared among the sites"
    if terms.reward not in MONEY:
        yield f"{shared} by the rule {_q(terms.reward)}, {_NOT_INSTALLED}."
    elif terms.split:
        yield f"{shared}: {', '.join(map(_part, terms.split))}."
    else:
        yield f"{shared}. {MONEY[terms.reward].title}: {MONEY[terms.reward].meaning}"
    measure = _q(terms.measure) if terms.measure else "the study's default measure"
    yield f"Contributions are measured by {measure}. A site that is flagged as a free rider gets nothing."
    if names := [own for own in (terms.title, terms.period_name) if own]:
        yield f"The statements are for {_all(names)}."
    if terms.since:
        yield f"Only rows that are new since the run {_q(terms.since)} are paid for."
    if terms.periods:
        yield f"It is paid in {terms.periods} periods."
    if terms.costs_first:
        yield "Costs are repaid first, and the rest is shared."
    for name, title in (("cost", "Costs"), ("floor", "The least paid"), ("cap", "The most paid")):
        if entries := by_site(getattr(terms, name)):
            whose = {None: "any site not named", site: "this site"}
            each = (f"{money(a)} for {whose.get(s) or _q(s or '')}" for s, a in entries)
            yield f"{title}: {'; '.join(each)}."
    if terms.pay_anyway:
        yield f"Paid even if flagged: {_all(terms.pay_anyway)}."
    if terms.set:
        yield f"The scheme's settings: {_all(terms.set)}."


def _part(entry: str) -> str:
    part, subject, size = split_entry(entry)
    words = f"{_figure(size)}% {_PARTS.get(part, _q(part))}"
    return f"{words} ({_q(subject)})" if subject else words


def _figure(text: str) -> str:
    """An amount or a currency code as it is, and anything else in quotes."""
    is_plain = text.isascii() and (text.replace(".", "", 1).isdigit() or text.isalpha())
    return text if is_plain and (len(text) <= 3 or not text.isalpha()) else _q(text)


def _returns(plan: StudyPlan) -> Iterator[str]:
    if not plan.is_recorded:
        yield "Nothing: this study keeps no sealed record."
        return
    what, check = ["the digest"], ""
    if plan.amends is None:
        what.append("the model that it is due")
    if plan.payment is not None:
        what += ["its statement", "the figures behind its payout"]
        check = ", once it has recomputed its payout by this rule"
    given = " and ".join(filter(None, (", ".join(what[:-1]), what[-1])))
    yield f"At the end this site receives {given}."
    yield f"It signs this plan on approval, and one final digest{check}."


def _conflicts(plan: StudyPlan, policy: Policy, site: str) -> Iterator[str]:
    allowed = (*policy.requests, OPTIONAL_IF_MASKED) if plan.secure_aggregation else policy.requests
    refused = [f"{kind} requests" for kind in plan.requests if kind not in allowed]
    refused += [f"the model {_q(name)}" for name in plan.models if name not in policy.models]
    labels = filter(None, (plan.columns.label, plan.columns.time))
    dialect = plan.reading.get(site, Dialect())
    barred = (own for own in labels if not policy.allows_label(own, dialect.source_of(own)))
    refused += [f"predicting {_q(label)}" for label in barred]
    if plan.vertical and plan.vertical not in policy.vertical:
        refused.append(f"the vertical protocol {plan.vertical}")
    if plan.requests and policy.secure_aggregation and not plan.secure_aggregation:
        refused.append("studies without secure aggregation")
    if plan.requests and policy.epsilon and not plan.privacy:
        refused.append("studies without differential privacy")
    if refused:
        yield f"The policy refuses {'; '.join(refused)}. Approving does not change that."
