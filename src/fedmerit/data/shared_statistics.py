"""What a site that opts in shows to the others. No figure rests on fewer than `min_count` rows."""

from collections.abc import Mapping, Sequence

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import CategoryFeature, NumberFeature, Target
from fedmerit.data.summaries import Moments, Profile, Summary


class Statistics(Frozen):
    """Columns go by name. A count that is too small to show, or leaves too few out, is absent.

    Attributes:
        gaps: Rows without a value.
        categories: Rows in each category.
        classes: Rows in each class of the label.
        label: The moments of a regression's label.
    """

    rows: int
    gaps: dict[str, int]
    moments: dict[str, Moments]
    categories: dict[str, dict[str, int]]
    classes: dict[str, int]
    label: Moments | None


def shared_statistics(
    profile: Profile,
    summary: Summary,
    of_label: Summary,
    features: Sequence[NumberFeature | CategoryFeature],
    target: Target,
    min_count: int,
) -> Statistics:
    least = max(min_count, profile.min_count)

    def showable(counts: Mapping[str, int]) -> dict[str, int]:
        def safe(count: int) -> bool:
            # A site raises a smaller count to the least.
            return count == 0 or count > least or least == 1

        return {
            name: count
            for name, count in counts.items()
            if safe(count) and safe(profile.rows - count)
        }

    present = {key: found.count for key, found in summary.moments.items()}
    present |= {key: found.present for key, found in summary.categories.items()}
    labels = of_label.classes.counts if of_label.classes else {}
    return Statistics(
        rows=profile.rows,
        gaps=showable({f.name: profile.rows - present.get(f.key, 0) for f in features}),
        moments={
            # The exact count would give away a number of gaps that was too small to show.
            f.name: summary.moments[f.key].model_copy(
                update={"count": present[f.key] // least * least}
            )
            for f in features
            if isinstance(f, NumberFeature) and not f.is_date and present.get(f.key, 0) >= least
        },
        categories={
            f.name: summary.categories[f.key].counts
            for f in features
            if f.key in summary.categories
        },
        classes=showable(
            {c.name: sum(labels.get(key, 0) for key in c.keys) for c in target.classes}
        ),
        label=of_label.moments.get(target.key),
    )
