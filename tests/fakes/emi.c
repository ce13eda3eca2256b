/* Stands for cfgmgr32.dll and kernel32.dll on a machine with energy meters. errno stands for GetLastError.
   The compiler lays out the answers from the fields that Microsoft documents for emi.h, at Windows' sizes. */
#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t wide;
typedef struct { uint32_t first; uint16_t second, third; uint8_t rest[8]; } Guid;
typedef struct { int32_t unit; wide maker[16], model[16]; uint16_t revision, name_size; wide name[1]; } MetadataV1;
typedef struct { int32_t unit; uint16_t name_size; wide name[1]; } ChannelV2;
typedef struct { wide maker[16], model[16]; uint16_t revision, channel_count; ChannelV2 channels[1]; } MetadataV2;
typedef struct { uint64_t picowatt_hours, time_100ns; } Measurement;

enum { MAX_METERS = 80, MAX_CHANNELS = 8, MAX_NAME = 40, PATH_LENGTH = 9 };
enum { FILE_NOT_FOUND = 2, INVALID_HANDLE = 6, INVALID_PARAMETER = 87, INSUFFICIENT_BUFFER = 122 };
enum { CR_SUCCESS = 0, CR_BUFFER_SMALL = 0x1A };
#define READ_REQUEST(function) (0x22 << 16 | 1 << 14 | (function) << 2)
#define FIRST_HANDLE ((intptr_t)0x7A5 << 32) /* it does not survive a cast to 32 bits */

typedef struct {
    int version, unit, channel_count, is_gone, open_error, request_error;
    int name_padding, metadata_cut, measurement_cut; /* in bytes */
    uint32_t claimed_size;
    char names[MAX_CHANNELS][MAX_NAME];
    Measurement measurements[MAX_CHANNELS];
} Meter;

Meter meters[MAX_METERS];
int meter_count, list_status, arrivals;
atomic_int open_handles, opens;

static const Guid ENERGY_METER = {0x45bd8344, 0x7ed6, 0x49cf, {0xa4, 0x40, 0xc2, 0x76, 0xc9, 0x33, 0xb0, 0x53}};

static void widen(void *target, const char *text) {
    wide *letter = target;
    do *letter++ = *text; while (*text++);
}

static void write_path(wide *path, int index) {
    widen(path, "\\\\?\\emi#");
    path[PATH_LENGTH - 2] = 0x400 + index; /* outside ASCII */
}

static uint32_t write_list(const Guid *interface, wide *list) {
    uint32_t length = 0;
    for (int index = 0; index < meter_count; index++) {
        if (meters[index].is_gone || memcmp(interface, &ENERGY_METER, sizeof(Guid))) continue;
        write_path(list + length, index);
        length += PATH_LENGTH;
    }
    list[length] = 0;
    return length + 1;
}

uint32_t CM_Get_Device_Interface_List_SizeW(uint32_t *length, const Guid *interface, wide *device, uint32_t flags) {
    wide list[MAX_METERS * PATH_LENGTH + 1];
    *length = write_list(interface, list);
    if (arrivals > 0) { /* the last meter arrives only after this call */
        arrivals--;
        *length -= PATH_LENGTH;
    }
    return list_status;
}

uint32_t CM_Get_Device_Interface_ListW(const Guid *interface, wide *device, wide *out, uint32_t room, uint32_t flags) {
    wide list[MAX_METERS * PATH_LENGTH + 1];
    uint32_t length = write_list(interface, list);
    if (length > room) return CR_BUFFER_SMALL;
    memcpy(out, list, length * sizeof(wide));
    return CR_SUCCESS;
}

static intptr_t fail(int error, intptr_t result) {
    errno = error;
    return result;
}

intptr_t CreateFileW(const wide *path, uint32_t access, uint32_t sharing, void *security, uint32_t disposition,
                     uint32_t flags, void *template) {
    if (access != 0x80000000u || !(sharing & 1) || disposition != 3) return fail(INVALID_PARAMETER, -1);
    for (int index = 0; index < meter_count; index++) {
        wide own[PATH_LENGTH];
        write_path(own, index);
        if (meters[index].is_gone || memcmp(path, own, sizeof own)) continue;
        if (meters[index].open_error) return fail(meters[index].open_error, -1);
        opens++, open_handles++;
        return FIRST_HANDLE + index;
    }
    return fail(FILE_NOT_FOUND, -1);
}

static Meter *meter_of(intptr_t handle) {
    return handle >= FIRST_HANDLE && handle < FIRST_HANDLE + meter_count ? &meters[handle - FIRST_HANDLE] : NULL;
}

int32_t CloseHandle(intptr_t handle) {
    if (!meter_of(handle)) return fail(INVALID_HANDLE, 0);
    open_handles--;
    return 1;
}

static uint16_t name_size(const Meter *meter, int channel) {
    return (strlen(meter->names[channel]) + 1) * sizeof(wide) + meter->name_padding;
}

static uint32_t write_metadata(const Meter *meter, char *out) {
    if (meter->version == 1) {
        MetadataV1 header = {meter->unit, {'O', 'E', 'M'}, {'M'}, 7, name_size(meter, 0)};
        memcpy(out, &header, sizeof header);
        widen(out + offsetof(MetadataV1, name), meter->names[0]);
        return offsetof(MetadataV1, name) + header.name_size;
    }
    MetadataV2 header = {{'O', 'E', 'M'}, {'M'}, 7, meter->channel_count};
    memcpy(out, &header, sizeof header);
    uint32_t size = offsetof(MetadataV2, channels);
    for (int index = 0; index < meter->channel_count; index++) {
        ChannelV2 channel = {meter->unit, name_size(meter, index)};
        memcpy(out + size, &channel, sizeof channel);
        widen(out + size + offsetof(ChannelV2, name), meter->names[index]);
        size += offsetof(ChannelV2, name) + channel.name_size;
    }
    return size;
}

int32_t DeviceIoControl(intptr_t handle, uint32_t request, void *in, uint32_t in_size, void *out, uint32_t room,
                        uint32_t *written, void *overlapped) {
    Meter *meter = meter_of(handle);
    if (!meter) return fail(INVALID_HANDLE, 0);
    if (meter->request_error) return fail(meter->request_error, 0);
    _Alignas(8) char metadata[2048] = {0};
    uint32_t metadata_size = write_metadata(meter, metadata) - meter->metadata_cut;
    uint32_t claimed_size = meter->claimed_size ? meter->claimed_size : metadata_size;
    uint16_t version = meter->version;
    const void *answer;
    uint32_t size;
    switch (request) {
    case READ_REQUEST(0): answer = &version, size = sizeof version; break;
    case READ_REQUEST(1): answer = &claimed_size, size = sizeof claimed_size; break;
    case READ_REQUEST(2): answer = metadata, size = metadata_size; break;
    case READ_REQUEST(3):
        answer = meter->measurements, size = meter->channel_count * sizeof(Measurement) - meter->measurement_cut;
        break;
    default: return fail(INVALID_PARAMETER, 0);
    }
    if (room < size) return fail(INSUFFICIENT_BUFFER, 0);
    memcpy(out, answer, size);
    *written = size;
    return 1;
}
