"""Serve a web page that captions a file or a recording, and rates a caption of one's own."""

import ipaddress
import logging
import os
import socket
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from espnet2_aac.bin.arguments import add_model_options, load_captioner
from espnet2_aac.bin.command import command, new_parser
from espnet2_aac.errors import AacError

logger = logging.getLogger("espnet2_aac")


@command()
def main(words: Sequence[str] | None = None) -> None:
    """Serve the page until the command is interrupted."""
    parser = new_parser("demo", __doc__)
    parser.add_argument(
        "--port",
        type=int,
        default=7860,
        metavar="N",
        help="port to listen on; 0 takes a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="address to listen on; 0.0.0.0 lets other machines in (default: %(default)s)",
    )
    parser.add_argument(
        "--window",
        type=float,
        metavar="SECONDS",
        help="longest stretch of audio for one caption, until a visitor changes it (default: the model's limit)",
    )
    add_model_options(parser)
    args = parser.parse_args(words)
    if find_spec("gradio") is None:
        raise AacError(
            "the page needs Gradio, which is the extra 'demo' of this package. Install the package again with it, "
            "as in: pip install '.[demo]'. Or add just that: pip install 'gradio>=6.34,<7'"
        )

    with _listen(args.host, args.port) as listener, tempfile.TemporaryDirectory(prefix="espnet2-aac-") as name:
        folder = Path(name).resolve()
        os.environ.update(GRADIO_TEMP_DIR=str(folder), GRADIO_ANALYTICS_ENABLED="False")  # read as it is imported

        import uvicorn

        from espnet2_aac.demo.server import build_app

        captioner = load_captioner(args)
        names = " + ".join(map(_short_name, [args.model, *args.ensemble]))
        app = build_app(captioner, names, captioner.window_length(args.window), folder)
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            logger.warning("The page has no password: all who can reach this machine's port %d can use it", port)
        print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}/ until Ctrl-C", flush=True)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Open the server's socket. This comes before the model is loaded, so that a taken port is known at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise AacError(f"cannot listen on {host}, port {port}: {error}. Choose another --port or --host") from error


def _short_name(model: str) -> str:
    """Shorten a model's path to its last two parts, so that visitors do not see this machine's folders."""
    return "/".join(Path(model).parts[-2:]).lstrip("/")
