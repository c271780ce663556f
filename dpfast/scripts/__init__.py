"""dpfast in a program that nobody edits.

`patch` puts the class of `stand_in` under torch's name. The commands `run` and `check` each make a patch and then start
the user's `program`, whose `usage` of its wrappers they observe. `check` keeps it in a `sandbox`.
"""
