/* A stand-in for the CUDA driver with two cards, of which the second on the bus is the faster and so comes first. */
#include <stdlib.h>
#include <string.h>

static int visible[2] = {1, 0}, count = 2;

int cuInit(unsigned flags) {
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    if (setting) visible[0] = visible[atoi(setting)], count = 1;
    return 0;
}

int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible[index]; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11 * (device + 1), 16); return 0; }
