"""Finds a board's NPU, and refuses programs that the board cannot run."""

from contextlib import ExitStack, suppress

from irc.diagnostics import IrcError, error, listing
from irc.npu.registers import Block, split_command
from irc.options import Driver
from irc.program.checks import check
from irc.program.dataflow import prove_dataflow
from irc.program.outdated import outdated_tasks
from irc.program.program import Program
from irc.runtime import kernel
from irc.runtime.device import Device
from irc.runtime.drm import Node
from irc.runtime.rknpu import Rknpu
from irc.runtime.rocket import Rocket

_DRIVERS = {
    Driver.ROCKET: "rocket (/dev/accel, Linux 6.18 or later with CONFIG_DRM_ACCEL_ROCKET)",
    Driver.RKNPU: "rknpu (/dev/dri, Rockchip's kernel)",
}
_INSTEAD = "or use the device simulator"


def open_board(wanted: str, program: Program, chain: bool, owner: ExitStack) -> list[Device]:
    driver, path = find(wanted)
    programs = program, *program.variants
    for each in programs:
        check(each)
        if outdated := outdated_tasks(each):
            raise IrcError(*outdated)
        prove_dataflow(each)
    split = len({task.core for each in programs for task in each.tasks}) or 1
    if driver is Driver.RKNPU:
        return [Rknpu(_open(path, owner), split, chain)]
    for each in programs:
        _check_for_rocket(each, split)
    return [Rocket(_open(path, owner)) for _ in range(program.cores // split)]


def find(wanted: str) -> tuple[Driver, str]:
    """Return the driver named `wanted`, or either driver for "auto", and its device node's path."""
    found, denied = {}, []
    for path in kernel.SYSTEM.nodes():
        try:
            with ExitStack() as probe:
                found[path] = driver = Node(path, probe).driver()
        except PermissionError:
            denied.append(path)
        except OSError:
            found[path] = "no DRM driver"
        else:
            if driver in _DRIVERS and wanted in (driver, "auto"):
                _check_chip(path)
                return Driver(driver), path
    raise _not_found(wanted, found, denied)


def driver_version(wanted: str) -> str:
    with ExitStack() as owner:
        return _open(find(wanted)[1], owner).version()


def _not_found(wanted: str, found: dict[str, str], denied: list[str]) -> IrcError:
    needed = " or ".join(text for name, text in _DRIVERS.items() if wanted in (name, "auto"))
    if other := next((driver for driver in found.values() if driver in _DRIVERS), None):
        message = f"this board has the driver {other}, not {wanted}; use the device {other} or auto"
        return error("no-device", message)
    if denied:
        message = (
            f"no permission to open {listing(denied)}, where the NPU may be; join the node's group "
            f"(usually `sudo usermod -aG render $USER`) and log in again; if only root may use it, "
            f"add the udev rule of docs/guides/board.md, {_INSTEAD}"
        )
        return error("device-permission", message)
    seen = ", ".join(f"{path} ({driver})" for path, driver in found.items()) or "no device node"
    fix = "run on an RK3588 board with that driver loaded"
    if "/dev/rknpu" in found:
        fix = "build the kernel with CONFIG_ROCKCHIP_RKNPU_DRM_GEM"
    message = f"no NPU here: found {seen}, and need the driver {needed}; {fix}, {_INSTEAD}"
    return error("no-device", message)


def _check_chip(path: str) -> None:
    """Raise unless the chip is an RK3588. The same drivers serve NPUs with other registers."""
    names = []
    with suppress(OSError):  # A container may hide the device tree.
        names = kernel.SYSTEM.chip()
    if names and not any("rk358" in name for name in names):
        message = f"{path} is the NPU of {names[-1]}, and irc needs an RK3588; use one, {_INSTEAD}"
        raise error("wrong-chip", message)


def _open(path: str, owner: ExitStack) -> Node:
    try:
        return Node(path, owner)
    except OSError as failure:
        raise error("driver-failure", f"cannot open {path}: {failure.strerror}") from None


def _check_for_rocket(program: Program, split: int) -> None:
    pools = (t.op for t in program.tasks if split_command(t.words.item(-1))[2] & Block.PPU.enable)
    if pool := next(pools, None):
        lack = f"{pool} runs on the PPU, and the rocket driver hangs on such a task"
    elif split > 1:
        lack = f"its layers are split over {split} cores, which share no buffers under rocket"
    else:
        return
    message = f"this program is for the rknpu driver: {lack}; compile it with --target rocket"
    raise error("wrong-target", message)
