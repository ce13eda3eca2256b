"""The requests and answers of Windows' Energy Meter Interface, as the SDK's emi.h lays them out."""

import contextlib
import struct
import uuid
from collections.abc import Iterator

from greenprof.energy.sensors.protocol import ReadError
from greenprof.energy.sensors.windows_devices import CallError, WindowsDevices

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


class Meters:
    """A meter is a device with one or more named channels. Every failure is a ReadError, and no handle stays open."""

    def __init__(self) -> None:
        self._devices = WindowsDevices()

    def paths(self) -> list[str]:
        try:
            return self._devices.paths(_INTERFACE)
        except CallError as error:
            raise ReadError(f"Windows cannot list its energy meters ({error}).", _DRIVER_FIX) from error

    def channel_names(self, path: str) -> list[str]:
        with self._opened(path) as handle:
            (version,) = _VERSION.unpack(self._devices.ask(handle, _GET_VERSION, _VERSION.size))
            if version not in (1, 2):
                raise ReadError(
                    f"An energy meter uses version {version} of its interface, and greenprof knows 1 and 2.",
                    "Upgrade greenprof.",
                )
            (size,) = _METADATA_SIZE.unpack(self._devices.ask(handle, _GET_METADATA_SIZE, _METADATA_SIZE.size))
            if not 0 < size <= _LARGEST_METADATA:
                raise _damaged()
            metadata = self._devices.ask(handle, _GET_METADATA, size)
            if version == 1:
                return _names(metadata, _V1_HEADER, offset=0, count=1)
            (count,) = _V2_HEADER.unpack_from(metadata)
            return _names(metadata, _V2_CHANNEL, offset=_V2_HEADER.size, count=count)

    def joules(self, path: str, channel_count: int) -> list[float]:
        """Each channel's running total."""
        size = channel_count * _MEASUREMENT.size
        with self._opened(path) as handle:
            answer = self._devices.ask(handle, _GET_MEASUREMENT, size)
        if len(answer) != size:
            raise _damaged()
        return [energy * _JOULES_PER_PICOWATT_HOUR for (energy,) in _MEASUREMENT.iter_unpack(answer)]

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[int]:
        try:
            with self._devices.opened(path) as handle:
                yield handle
        except CallError as error:
            raise _explained(error) from error
        except (struct.error, UnicodeDecodeError) as error:
            raise _damaged() from error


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


def _explained(error: CallError) -> ReadError:
    if error.code == _ACCESS_DENIED:
        return ReadError("Windows denies access to an energy meter.", "Run Python as an administrator.")
    if error.code in _GONE:
        return ReadError(
            "An energy meter has disappeared, which can happen when its driver restarts.",
            "Measure again, and restart Windows if it is still missing.",
        )
    return ReadError(f"An energy meter does not answer ({error}).", _DRIVER_FIX)
