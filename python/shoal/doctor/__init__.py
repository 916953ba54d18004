"""`shoal doctor`: what a machine or a job has, and what is wrong with it."""
