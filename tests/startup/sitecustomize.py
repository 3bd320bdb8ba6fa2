"""Python imports this as it starts, in the commands that tests run.

Those spend most of their time importing torch, and a quarter of that looking for garbage.
"""

import gc

gc.set_threshold(200_000)
