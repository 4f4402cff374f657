"""Starts the hooks in every Python that has this directory on PYTHONPATH, then runs the job's own sitecustomize.

`gpumon attach` runs this file in a live process, under another name, and calls `join`. Old interpreters run it too,
so it keeps to their syntax.
"""

import os
import sys

_BOOT_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_IS_SUPPORTED = sys.version_info >= (3, 12)


def join(environment):
    # type: (dict[str, str]) -> None
    if _IS_SUPPORTED:
        _load_package()
        from gpumon_hooks import late_install

        late_install.install_hooks(environment, from_outside=True)


def _start_hooks():
    # type: () -> None
    _load_package()
    from gpumon_hooks import startup

    startup.install()


def _report_unsupported_python():
    # type: () -> None
    """Sends one event and installs nothing. The `u` prefixes make Python 2 marshal text, not bytes."""
    import _socket
    import marshal
    import time

    event = {
        u"type": u"unsupported_python",
        u"time": time.time(),
        u"process": u"%d" % os.getpid(),
        u"version": u"%d.%d" % sys.version_info[:2],
        u"has_torch": any(os.path.isdir(os.path.join(entry, "torch")) for entry in sys.path),
    }  # fmt: skip
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.setblocking(False)
        connection.connect(os.environ["GPUMON_SOCKET"])
        connection.send(marshal.dumps(event, 2))
    finally:
        connection.close()


def _load_package():
    # type: () -> None
    # The same as importlib.machinery's, and already loaded.
    from _frozen_importlib import ModuleSpec
    from _frozen_importlib_external import SourceFileLoader

    # Loaded by path: the package's parent directory may be another environment's site-packages.
    package_directory = os.path.dirname(_BOOT_DIRECTORY)
    package = type(sys)("gpumon_hooks")
    package.__file__ = os.path.join(package_directory, "__init__.py")
    package.__spec__ = ModuleSpec("gpumon_hooks", SourceFileLoader("gpumon_hooks", package.__file__), is_package=True)
    package.__path__ = package.__spec__.submodule_search_locations = [package_directory]
    sys.modules.setdefault("gpumon_hooks", package)


def _run_next_sitecustomize():
    # type: () -> None
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = this_module
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _BOOT_DIRECTORY]
    if "GPUMON_SOCKET" in os.environ and "gpumon_hooks" not in sys.modules:
        try:
            _start_hooks() if _IS_SUPPORTED else _report_unsupported_python()
        except Exception:
            pass  # A hook error must not stop the job. The monitor reports a job in which no hook started.
    _run_next_sitecustomize()
