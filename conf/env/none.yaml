# For train: no environment, and so no evaluation.
id: null
