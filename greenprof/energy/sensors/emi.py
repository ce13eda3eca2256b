"""CPU and DRAM energy on Windows 11, whose Energy Meter Interface (EMI) passes on the RAPL counters."""

import contextlib
import ctypes
import functools
import re
import struct
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from ctypes import POINTER, c_int32, c_uint32, c_void_p
from typing import Any, NamedTuple

from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.energy.sensors.rapl import INSIDE_PACKAGE, SCOPES

# The type of each function's result, and then those of its arguments.
_SIGNATURES = {
    "CM_Get_Device_Interface_List_SizeW": (c_uint32, POINTER(c_uint32), c_void_p, c_void_p, c_uint32),
    "CM_Get_Device_Interface_ListW": (c_uint32, c_void_p, c_void_p, c_void_p, c_uint32, c_uint32),
    "CreateFileW": (c_void_p, c_void_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, c_void_p),
    "DeviceIoControl": (c_int32, c_void_p, c_uint32, *[c_void_p, c_uint32] * 2, POINTER(c_uint32), c_void_p),
    "CloseHandle": (c_int32, c_void_p),
}
_CR_BUFFER_SMALL = 0x1A
_PRESENT_DEVICES = 0
_GENERIC_READ = 0x8000_0000
_SHARE_READ_AND_WRITE = 0x1 | 0x2
_OPEN_EXISTING = 3
_INVALID_HANDLE = c_void_p(-1).value
_WCHAR_BYTES = 2
_LISTING_TRIES = 3


# The requests and answers of the interface, as the SDK's emi.h lays them out.
_INTERFACE = uuid.UUID("45bd8344-7ed6-49cf-a440-c276c933b053")
# CTL_CODE(FILE_DEVICE_UNKNOWN, function, METHOD_BUFFERED, FILE_READ_ACCESS), for functions 0 to 3.
_GET_VERSION = 0x224000
_GET_METADATA_SIZE = 0x224004
_GET_METADATA = 0x224008
_GET_MEASUREMENT = 0x22400C

_VERSION = struct.Struct("<H")
_METADATA_SIZE = struct.Struct("<I")
_V1_HEADER = struct.Struct("<i66xH")  # the unit; maker, model and revision, skipped; the bytes in the name that follows
_V2_HEADER = struct.Struct("<66xH")  # maker, model and revision, skipped; the number of channels that follow
_V2_CHANNEL = struct.Struct("<iH")  # the unit; the bytes in the name that follows, with no padding after it
_MEASUREMENT = struct.Struct("<Q8x")  # the energy; the device's own time, skipped since all sensors share one clock

_PICOWATT_HOURS = 0  # the only unit that is defined
_JOULES_PER_PICOWATT_HOUR = 3.6e-9
_LARGEST_METADATA = 1 << 20  # a damaged size must not allocate gigabytes

_ACCESS_DENIED = 5
# ERROR_FILE_NOT_FOUND, _PATH_NOT_FOUND, _DEV_NOT_EXIST, _NO_SUCH_DEVICE, _DEVICE_NOT_CONNECTED and _DEVICE_REMOVED.
_GONE = (2, 3, 55, 433, 1167, 1617)
_DRIVER_FIX = "Update Windows and the chipset driver, and measure again."


# This leaves out per-core channels, which are inside the package, and vendors' rails, which may overlap anything.
_CHANNEL = re.compile(r"RAPL_Package(\d+)_(PKG|DRAM|PP0|PP1)", re.IGNORECASE)
_FAMILIES = {"PKG": "package", "DRAM": "dram", "PP0": "core", "PP1": "uncore"}  # as Linux names them
_FIX = "Run on Windows 11 or Linux, outside a virtual machine, with an Intel or AMD CPU."


class _Channel(NamedTuple):
    """One RAPL counter, and the place where its meter gives it."""

    package: int
    family: str
    path: str
    position: int
    channel_count: int  # of its meter, which answers for all its channels at once


class Emi:
    """The sensor of each CPU package and its memory on Windows."""

    name = "emi"

    def __init__(self) -> None:
        self._channels_by_path: dict[str, list[_Channel]] = {}  # kept, since there may be a meter for every core

    @functools.cached_property
    def _driver(self) -> "_EmiDriver":
        return _EmiDriver()

    def domains(self) -> list[Domain]:
        if not _is_windows():
            return []
        try:
            paths = self._driver.paths()
        except ReadError as problem:
            return [_missing(problem)]
        channels: list[_Channel] = []
        failure = None
        for path in paths:
            try:
                channels += self._channels_of(path)
            except ReadError as problem:
                failure = ReadError(problem.reason, problem.fix)  # a copy, which holds no frames alive
        domains = self._domains(channels)
        if not any(channel.family == "package" for channel in channels):
            return [_missing(failure or _absent(paths)), *domains]
        if failure:  # that meter may be another socket's, so the total is incomplete without it
            domains.append(Domain("emi", "unread-meter", "other", "the whole device", problem=failure))
        return domains

    def _channels_of(self, path: str) -> list[_Channel]:
        if (known := self._channels_by_path.get(path)) is not None:
            return known
        names = self._driver.channel_names(path)
        channels = [
            _Channel(int(match[1]), _FAMILIES[match[2].upper()], path, position, len(names))
            for position, name in enumerate(names)
            if (match := _CHANNEL.fullmatch(name))
        ]
        if channels:
            # A channel that has counted nothing since the machine started is a part that this CPU does not meter.
            joules = self._driver.joules(path, len(names))
            channels = [channel for channel in channels if channel.family == "package" or joules[channel.position]]
        self._channels_by_path[path] = channels
        return channels

    def _domains(self, channels: list[_Channel]) -> list[Domain]:
        domains = []
        seen: Counter[str] = Counter()
        for channel in sorted(channels, key=lambda channel: channel.package):
            family = channel.family
            name = f"package-{channel.package}" + ("" if family == "package" else f"/{family}")
            is_counted = family in ("package", "dram")
            seen[name] += 1
            if seen[name] > 1 and not is_counted:
                continue  # it would cost a thread, and add nothing
            domains.append(
                Domain(
                    sensor="emi",
                    name=name if seen[name] == 1 else f"{name}#{seen[name]}",
                    part="memory" if family == "dram" else "cpu",
                    scope=SCOPES[family],
                    joules=functools.partial(self._joules, channel),
                    period_s=0.001,
                    source=self._driver,
                    max_w=2000.0,
                    overlap=None if is_counted else INSIDE_PACKAGE,
                    # Each die may repeat its socket's counter, so only the readings can tell dies from sockets.
                    may_mirror=f"emi-{family}" if is_counted else None,
                )
            )
        return domains

    def _joules(self, channel: _Channel) -> float:
        try:
            return self._driver.joules(channel.path, channel.channel_count)[channel.position]
        except ReadError:
            self._channels_by_path.pop(channel.path, None)  # it may come back with other channels
            raise


def _is_windows() -> bool:
    return sys.platform == "win32"


def _absent(paths: list[str]) -> ReadError:
    if paths:
        return ReadError("Windows has energy meters here, but none of them measures the CPU package.", _FIX)
    return ReadError("No sensor is exposed, as is usual in virtual machines and on Windows 10.", _FIX)


def _missing(problem: ReadError) -> Domain:
    return Domain("emi", "cpu", "cpu", SCOPES["package"], problem=problem)


class _EmiDriver:
    """The Windows calls that list the energy meters and read their channels. Every failure is a `ReadError`.

    Text is passed as UTF-16 bytes, and numbers have fixed widths, so that no size depends on the platform.
    """

    def __init__(self) -> None:
        self._list_size = _function("cfgmgr32", "CM_Get_Device_Interface_List_SizeW")
        self._list = _function("cfgmgr32", "CM_Get_Device_Interface_ListW")
        self._open = _function("kernel32", "CreateFileW")
        self._control = _function("kernel32", "DeviceIoControl")
        self._close = _function("kernel32", "CloseHandle")

    def paths(self) -> list[str]:
        """Lists the meters that are present now."""
        guid, length = _INTERFACE.bytes_le, c_uint32()
        for _ in range(_LISTING_TRIES):
            if status := self._list_size(ctypes.byref(length), guid, None, _PRESENT_DEVICES):
                raise _cannot_list("CM_Get_Device_Interface_List_SizeW", status)
            buffer = ctypes.create_string_buffer(length.value * _WCHAR_BYTES)
            status = self._list(guid, None, buffer, length, _PRESENT_DEVICES)
            if status != _CR_BUFFER_SMALL:  # which means that a device arrived between the two calls
                break
        if status:
            raise _cannot_list("CM_Get_Device_Interface_ListW", status)
        return [path for path in buffer.raw.decode("utf-16-le", "replace").split("\0") if path]

    def channel_names(self, path: str) -> list[str]:
        with self._opened(path) as handle:
            (version,) = _VERSION.unpack(self._ask(handle, _GET_VERSION, _VERSION.size))
            if version not in (1, 2):
                reason = f"An energy meter uses version {version} of its interface, and greenprof knows 1 and 2."
                raise ReadError(reason, "Upgrade greenprof.")
            (size,) = _METADATA_SIZE.unpack(self._ask(handle, _GET_METADATA_SIZE, _METADATA_SIZE.size))
            if not 0 < size <= _LARGEST_METADATA:
                raise _damaged()
            metadata = self._ask(handle, _GET_METADATA, size)
            if version == 1:
                return _names(metadata, _V1_HEADER, offset=0, count=1)
            (count,) = _V2_HEADER.unpack_from(metadata)
            return _names(metadata, _V2_CHANNEL, offset=_V2_HEADER.size, count=count)

    def joules(self, path: str, channel_count: int) -> list[float]:
        """Gives each channel's running total."""
        size = channel_count * _MEASUREMENT.size
        with self._opened(path) as handle:
            answer = self._ask(handle, _GET_MEASUREMENT, size)
        if len(answer) != size:
            raise _damaged()
        return [energy * _JOULES_PER_PICOWATT_HOUR for (energy,) in _MEASUREMENT.iter_unpack(answer)]

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[int]:
        name = f"{path}\0".encode("utf-16-le")
        handle = self._open(name, _GENERIC_READ, _SHARE_READ_AND_WRITE, None, _OPEN_EXISTING, 0, None)
        if handle == _INVALID_HANDLE:
            raise _last_error("CreateFileW")
        try:
            yield handle
        except (struct.error, UnicodeDecodeError) as error:
            raise _damaged() from error
        finally:
            self._close(handle)

    def _ask(self, handle: int, request: int, size: int) -> bytes:
        """Gives a meter's answer to a request, which may be shorter than `size`."""
        buffer, written = ctypes.create_string_buffer(size), c_uint32()
        if not self._control(handle, request, None, 0, buffer, size, ctypes.byref(written), None):
            raise _last_error("DeviceIoControl")
        return buffer.raw[: written.value]


def _function(library: str, name: str) -> Any:
    """Loads a function from our own instance of a library, since types set on `ctypes.windll` are shared."""
    function = getattr(ctypes.WinDLL(library, use_last_error=True), name)  # type: ignore[attr-defined, unused-ignore]
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function


def _cannot_list(function: str, code: int) -> ReadError:
    return ReadError(f"Windows cannot list its energy meters ({function} failed with code {code}).", _DRIVER_FIX)


def _last_error(function: str) -> ReadError:
    code = ctypes.get_last_error()  # type: ignore[attr-defined, unused-ignore]
    if code == _ACCESS_DENIED:
        return ReadError("Windows denies access to an energy meter.", "Run Python as an administrator.")
    if code in _GONE:
        reason = "An energy meter has disappeared, which can happen when its driver restarts."
        return ReadError(reason, "Measure again, and restart Windows if it is still missing.")
    return ReadError(f"An energy meter does not answer ({function} failed with code {code}).", _DRIVER_FIX)


def _names(metadata: bytes, header: struct.Struct, offset: int, count: int) -> list[str]:
    """Reads `count` records, each a header with a unit and a size, and then a name of that size."""
    names = []
    for _ in range(count):
        unit, name_size = header.unpack_from(metadata, offset)
        (name,) = struct.unpack_from(f"{name_size}s", metadata, offset + header.size)
        if unit != _PICOWATT_HOURS:
            raise ReadError(f"An energy meter counts in an unknown unit (number {unit}).", "Upgrade greenprof.")
        names.append(name.decode("utf-16-le", "surrogatepass").partition("\0")[0])
        offset += header.size + name_size
    return names


def _damaged() -> ReadError:
    return ReadError("An energy meter's driver gave a damaged answer.", _DRIVER_FIX)
