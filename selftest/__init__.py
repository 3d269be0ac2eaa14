"""The self-test and its child process."""
