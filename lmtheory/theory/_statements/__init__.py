"""The papers' statements, each with the cases that it is tried on."""

# Several bounds here are functions of one line. That lets a test replace one with a wrong formula,
# and see the verdict change.
