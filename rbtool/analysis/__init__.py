"""Understanding a dataset: its summary, its checks, its report, and choosing among its episodes.

Start at `inspection.summarize`. `merge` joins the chosen episodes of several datasets into one.
Everything here reads a chunk at a time, and needs no torch.
"""
