/* A stand-in for libnvidia-ml. A card's counter ticks every 100 ms, and adds what it drew since the last tick. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    double watts;
    int energy_status, power_status, is_stuck;
    unsigned percent;
    unsigned long long used_bytes, throttles;
    unsigned process, hangs;
    double noise; /* the largest error of one tick, as a share */
    double since, pending_j, shown_j, true_j;
} Card;

typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned instances[2];
} Process;

typedef struct {
    unsigned field, scope;
    long long time, latency;
    int type, status;
    unsigned long long value;
} Field;

Card cards[4];
int card_count, init_status;

double simulated_now; /* 0 leaves the cards on the real clock */

static double now(void) {
    if (simulated_now) return simulated_now;
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

/* Brings the counter up to now, then changes the power unless `watts` is negative. */
double advance_card(Card *card, double watts) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    double at = now(), tick = (long long)(at * 10) / 10.0;
    if (!card->since) card->since = tick;
    card->true_j += card->watts * (at - card->since);
    if (tick > card->since) {
        card->shown_j += (card->pending_j + card->watts * (tick - card->since)) * (1 + card->noise * (2 * drand48() - 1));
        card->pending_j = 0;
        card->since = tick;
    }
    card->pending_j += card->watts * (at - card->since);
    card->since = at;
    if (watts >= 0) card->watts = watts;
    double shown_j = card->shown_j;
    pthread_mutex_unlock(&lock);
    return shown_j;
}

/* The power law: work draws `watts` for `seconds`, and then the card is as it was. */
void work(Card *card, double watts, double seconds) {
    double idle_w = card->watts, end = now() + seconds;
    advance_card(card, watts);
    while (now() < end) {}
    advance_card(card, idle_w);
}

int nvmlInitWithFlags(unsigned flags) { return init_status; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "1.2.3"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = card_count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) { *card = &cards[index]; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Card **card) { return 6; }
int nvmlDeviceGetName(Card *card, char *out, unsigned size) { snprintf(out, size, "Fake GPU"); return 0; }

int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) {
    snprintf(out, size, "GPU-%dabc-0000", (int)(card - cards));
    return 0;
}

int nvmlDeviceGetTotalEnergyConsumption(Card *card, unsigned long long *millijoules) {
    while (*(volatile unsigned *)&card->hangs) usleep(1000);
    *millijoules = 5000 + (card->is_stuck ? 0 : 1000 * advance_card(card, -1));
    return card->energy_status;
}

int nvmlDeviceGetPowerUsage(Card *card, unsigned *milliwatts) {
    *milliwatts = card->watts * 1000;
    return card->power_status;
}

/* As on cards without instant power: the call succeeds, and the field fails and reads 0. */
int nvmlDeviceGetFieldValues(Card *card, int count, Field *fields) {
    fields[0].status = 3;
    fields[0].value = 0;
    return 0;
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned *rates) { rates[0] = card->percent; rates[1] = 0; return 0; }

int nvmlDeviceGetMemoryInfo(Card *card, unsigned long long *total_free_used) {
    total_free_used[0] = 16ULL << 30;
    total_free_used[1] = (16ULL << 30) - card->used_bytes;
    total_free_used[2] = card->used_bytes;
    return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, unsigned long long *mask) { *mask = card->throttles; return 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = card->process != 0;
    if (*count > room) return 7;
    if (*count) processes[0].pid = card->process;
    return 0;
}

/* Only other tools ask for these. */
int nvmlDeviceGetArchitecture(Card *card, unsigned *architecture) { *architecture = 7; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(Card *card, unsigned *milliwatts) { *milliwatts = 300000; return 0; }
int nvmlDeviceGetTemperature(Card *card, int sensor, unsigned *celsius) { *celsius = 40; return 0; }
int nvmlDeviceGetTemperatureV(Card *card, int *version_sensor_celsius) { version_sensor_celsius[2] = 40; return 0; }
int nvmlDeviceGetComputeMode(Card *card, unsigned *mode) { *mode = 0; return 0; }
int nvmlDeviceGetC2cModeInfoV(Card *card, void *info) { return 3; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card *card, unsigned *count, Process *processes) { *count = 0; return 0; }
