"""Keeps a script under `dpfast check` from changing the user's files.

`overlay` decides where each write goes. Three layers ask it: `redirects` for Python's file functions, `writers` for
libraries that write from native code, and on Linux `syscalls` for everything else. `supervisor` owns the process.
"""
