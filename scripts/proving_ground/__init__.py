"""Small simulated systems whose true values are known, on which the judge is measured."""
