"""The work that is timed, which says nothing of how it is measured."""
