"""The Windows calls that list devices and ask a device for data."""

import contextlib
import ctypes
import uuid
from collections.abc import Iterator
from ctypes import POINTER, c_int32, c_uint32, c_void_p

_CR_SUCCESS = 0
_CR_BUFFER_SMALL = 0x1A
_PRESENT_DEVICES = 0
_GENERIC_READ = 0x8000_0000
_SHARE_READ_AND_WRITE = 0x1 | 0x2
_OPEN_EXISTING = 3
_INVALID_HANDLE = c_void_p(-1).value
_WCHAR_BYTES = 2
_LISTING_TRIES = 3


class CallError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with code {code}")
        self.code = code


class WindowsDevices:
    """Text is passed as UTF-16 bytes, and numbers have fixed widths, so that no size depends on the platform."""

    def __init__(self) -> None:
        # These are our own instances: argtypes set on `ctypes.windll` would change them for every library.
        manager, kernel = _load("cfgmgr32"), _load("kernel32")

        self._list_size = manager.CM_Get_Device_Interface_List_SizeW
        self._list_size.argtypes = [POINTER(c_uint32), c_void_p, c_void_p, c_uint32]
        self._list_size.restype = c_uint32

        self._list = manager.CM_Get_Device_Interface_ListW
        self._list.argtypes = [c_void_p, c_void_p, c_void_p, c_uint32, c_uint32]
        self._list.restype = c_uint32

        self._open = kernel.CreateFileW
        self._open.argtypes = [c_void_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, c_void_p]
        self._open.restype = c_void_p

        self._ask = kernel.DeviceIoControl
        self._ask.argtypes = [c_void_p, c_uint32, c_void_p, c_uint32, c_void_p, c_uint32, POINTER(c_uint32), c_void_p]
        self._ask.restype = c_int32

        self._close = kernel.CloseHandle
        self._close.argtypes = [c_void_p]
        self._close.restype = c_int32

    def paths(self, interface: uuid.UUID) -> list[str]:
        """The devices that offer an interface now."""
        guid, length = interface.bytes_le, c_uint32()
        for _ in range(_LISTING_TRIES):
            status = self._list_size(ctypes.byref(length), guid, None, _PRESENT_DEVICES)
            if status != _CR_SUCCESS:
                raise CallError("CM_Get_Device_Interface_List_SizeW", status)
            buffer = ctypes.create_string_buffer(length.value * _WCHAR_BYTES)
            status = self._list(guid, None, buffer, length, _PRESENT_DEVICES)
            if status != _CR_BUFFER_SMALL:  # which means that a device arrived between the two calls
                break
        if status != _CR_SUCCESS:
            raise CallError("CM_Get_Device_Interface_ListW", status)
        return [path for path in buffer.raw.decode("utf-16-le", "replace").split("\0") if path]

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[int]:
        """Gives a handle to the device."""
        name = f"{path}\0".encode("utf-16-le")
        handle = self._open(name, _GENERIC_READ, _SHARE_READ_AND_WRITE, None, _OPEN_EXISTING, 0, None)
        if handle == _INVALID_HANDLE:
            raise CallError("CreateFileW", _last_error())
        try:
            yield handle
        finally:
            self._close(handle)

    def ask(self, handle: int, request: int, size: int) -> bytes:
        """The device's answer, which may be shorter than `size`."""
        buffer, written = ctypes.create_string_buffer(size), c_uint32()
        if not self._ask(handle, request, None, 0, buffer, size, ctypes.byref(written), None):
            raise CallError("DeviceIoControl", _last_error())
        return buffer.raw[: written.value]


def _load(name: str) -> ctypes.CDLL:
    return ctypes.WinDLL(name, use_last_error=True)  # type: ignore[attr-defined, unused-ignore]


def _last_error() -> int:
    return ctypes.get_last_error()  # type: ignore[attr-defined, unused-ignore]
