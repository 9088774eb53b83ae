import os

# Tests, and the processes that they start, must neither use nor change the tiles that the user has tuned.
os.environ["TILEWRIGHT_TILES"] = "off"
