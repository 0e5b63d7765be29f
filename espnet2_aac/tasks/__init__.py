"""Our model and task as ESPnet's trainer sees them."""

import io
from contextlib import redirect_stderr

with redirect_stderr(io.StringIO()):  # it prints a remark on Flash Attention, which we do not use
    import espnet2.tasks.abs_task  # noqa: F401
