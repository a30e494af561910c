# The environment that the data or the checkpoint records, if Gymnasium knows it, and else none.
id: auto
