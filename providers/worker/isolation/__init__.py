"""Kernel-level isolation, in two stages.

1. `namespaces.set_up_isolation` runs once in the supervisor. It creates the user, network and
   mount namespaces that the whole sandbox shares.
2. `confinement.confine_compartment` runs in each compartment. On Linux it joins the `cgroups`,
   enters a private `root_filesystem`, drops privileges, and applies `landlock` and `seccomp`. On
   macOS it applies a `seatbelt` profile.
"""
