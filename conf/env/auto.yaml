# Uses the environment that the data or the trained policy records, if there is one.
id: auto
