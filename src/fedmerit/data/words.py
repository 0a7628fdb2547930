"""Every word that means something in a cell or in a column's name, in lower case.

To know another spelling or language, add it here.
"""

import string


def _words(text: str) -> frozenset[str]:
    return frozenset(word.strip() for word in text.split(","))


# Missing values.

# No value among numbers, but possibly real categories among words.
MAYBE_MISSING = _words("""
    none, nil, missing, unknown, not available, not applicable, not assessed, not done, not evaluated,
    not recorded, not reported, -, --, ---, ., \u2013, \u2014""") | {
    # As Stata and SAS export their kinds of missing value.
    f".{letter}"
    for letter in string.ascii_lowercase + "_"
}
# An answer that says nothing, such as a class of the label that is no outcome.
UNKNOWN = MAYBE_MISSING - _words("none, nil, -") | _words("""
    unk, unkn, ukn, not known, nk, n/k, dk, don't know, dont know, do not know, unsure, not sure, refused,
    declined to answer, prefer not to say, no answer, no response, no data, not stated, not specified,
    not evaluable, nask, asku,
    unspecified, undetermined, indeterminate, unavailable, pending, tbd, lost to follow up, ltfu, ??,
    unbekannt, k.a, keine angabe, inconnu, desconocido, desconhecido, sconosciuto, onbekend""")  # fmt: skip
# Registries and spreadsheets bracket such a word to say that it is no value.
_BRACKETED = {word for word in UNKNOWN if word[0].isalpha()} | _words(
    "na, n/a, null, blank, empty, discrepancy"
)
MISSING = _words("""
    , ?, na, n/a, n.a., n.a, nan, -nan, nat, null, \\n, '-, '--, '---,
    #n/a, #na, #value!, #div/0!, #ref!, #num!, #null!, #name?""") | {
    f"{left}{word}{right}" for left, right in ("[]", "()", "<>") for word in _BRACKETED
}
UNKNOWN_CODES = frozenset(
    {7, 8, 9, 77, 88, 97, 98, 99, 777, 888, 997, 998, 999, 9998, 9999}
    | {-7, -8, -9, -77, -88, -98, -99, -999, -9999}
)
# What databases and spreadsheets write for no date.
NO_DATES = _words("""
    0001, 1753, 1800, 1900, 1901, 1904, 1960, 1970, 9999, 1899-12-30, 1899-12-31, 2099-12-31, 2999-12-31,
    4712-12-31, 9999-09-09, 9999-12-31""")

# Answers.

YES = _words(
    "1, 1.0, yes, y, true, t, positive, pos, checked, ticked, ja, wahr, oui, vrai, sí, sim"
)
NO = _words("""
    0, 0.0, no, n, false, f, negative, neg, unchecked, unticked, nein, falsch, non, faux, não, nee""")
FLAGS = dict.fromkeys(sorted(YES), "1") | dict.fromkeys(sorted(NO), "0")
DIGITS_AS_WORDS = {"1": "yes", "0": "no"}
SAME_ANSWERS = {"y": "yes", "true": "yes", "n": "no", "false": "no"}

# Which of two classes is the outcome.

HARMS = _words("""
    dead, death, died, deceased, expired, fatal, killed, mortality, tot, verstorben, gestorben, décédé,
    mort, fallecido, muerto, óbito, deceduto, overleden,
    case, cases, disease, diseased, sick, ill, infected, infection, cancer, tumor, tumour, malignant,
    abnormal, affected, relapse, relapsed, recurrence, recurred, recurrent, progression, progressed,
    readmitted, readmission, complication, complications, krank, malade,
    fraud, fraudulent, default, defaulted, defaulter, delinquent, arrears, charged, chargeoff, bankrupt,
    insolvent, ausfall, betrug, fraude, reoffended, recidivist""")
# A class with one of these is the outcome, unless the other has one too.
EVENTS = HARMS | _words("event, events, present, detected, churn, churned, attrited, exited, spam")
# Beside a class with one of these, the other is the outcome.
SPARED = _words("""
    alive, living, lived, survived, survive, survivor, surviving, lebend, lebt, überlebt, vivant, vivo,
    control, controls, healthy, normal, benign, unaffected, gesund, sain, sano,
    legitimate, legit, genuine, paid, repaid, performing, solvent""")
NON_EVENTS = SPARED | _words("censored, absent")
NEGATIONS = _words("no, not, non, none, never, without, free, nicht, kein, keine, sans, pas, sin")
# Only beside its partner does the second of each name the outcome.
OPPOSITES = frozenset(
    {("good", "bad"), ("good", "poor"), ("low", "high"), ("below", "above"), ("under", "over")}
    | {("<", ">"), ("≤", ">"), ("<", "≥"), ("gut", "schlecht")}
)
# In the name of a survival study's label. CDISC fixes the first: 0 is the event.
CENSORING_FLAG = "cnsr"
# These are coded either way in practice. A stem is a pattern, as it may lie within a name such as OSCENS.
CENSORING = SPARED | _words("censored, survival, active, ongoing, lost")
CENSORING_STEMS = "(?<!li)cens(?!us)|cnsr|zensi"

# Names of columns.

IDENTIFIERS = _words("id, uuid, mrn, ssn, identifier, unnamed")
# At the end of a name.
IDENTIFIER_ENDS = IDENTIFIERS | _words("no, nr, num, number, nummer, key")
PEOPLE = _words("""
    patient, pat, person, subject, subj, participant, customer, client, member, user, student, employee""")
IDENTIFIED = _words("patient, customer, client, case, record, account, person, subject")
CODES = _words("code, codes, icd, diagnosis, diag, dx, cpt, drg, zip, zipcode, postcode, plz")
QUANTITIES = _words("""
    age, at, since, to, from, year, years, months, days, time, date, n, num, number, count, score, of,
    weight""")
# Each site may well have categories of its own in these.
LOCAL = _words("""
    site, centre, center, hospital, clinic, ward, unit, department, branch, office, team, doctor, physician,
    surgeon, provider, agent, country, state, province, region, county, district, city, town, zip, postcode,
    location, area, device, scanner, batch, year, month""")
# Never zero in a living person.
MEASUREMENTS = _words("""
    chol, cholesterol, glucose, bp, sbp, dbp, systolic, diastolic, pressure, pulse, bmi, weight, height,
    temperature, creatinine, haemoglobin, hemoglobin, albumin, sodium""")
COORDINATES = _words("latitude, longitude, lat, lon, lng")
TIME_UNITS = _words("hour, day, week, month, year")
SYNONYMS = tuple(
    map(
        _words,
        (
            "sex, gender",
            "sbp, systolic, sysbp, rsbp",
            "dbp, diastolic, diabp",
            "died, dead, death, deceased",
            "weight, wt, mass",
            "height, ht, stature",
            "glucose, gluc, sugar",
            "income, salary, earnings",
        ),
    )
)

# Around numbers.

TOTALS = _words("total, totals, grand total, sum, summe, gesamt")
CURRENCY_SIGNS = "$€£¥₹₩₽₪₺"
CURRENCIES = _words("eur, usd, gbp, chf, jpy, cny, inr, cad, aud, sek, nok, dkk, pln, kr, zł, kč")


def any_of(words: frozenset[str]) -> str:
    """As a regular expression. They must hold nothing that one would need to escape."""
    return f"(?:{'|'.join(sorted(words))})"
