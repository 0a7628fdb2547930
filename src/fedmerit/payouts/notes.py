"""The notes of a payment that other pages look for."""

BY_ROWS = (
    "Merit cannot be measured: all the rows together improve predictions by no more than noise "
    "would. So the money for merit is shared by rows."
)
UNCLAIMED = "No site clearly adds {}, so the money for it is shared by rows."
NEGATIVE = "A negative contribution counts as zero,"
