/* A stand-in for libnvidia-ml, with the habits of real cards. A query takes time. The counter ticks about every
   100 ms, each tick shows late, and some show only with the next one. Power is a mean over the last second. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define TICKS 128
#define FIRST_DESKTOP_ID 3000000

typedef struct {
    double watts;
    int energy_status, power_status, is_stuck;
    unsigned percent;
    unsigned long long used_bytes, throttles;
    unsigned process, hangs;
    unsigned second_process, percents[2], has_instant_power, reads;
    unsigned model;       /* cards with another number have another name */
    unsigned is_unaveraged; /* power is that of the very moment, which no real card is known to give */
    unsigned desktop_processes; /* as on Windows, they are listed for both compute and graphics */
    double noise;         /* the largest error of one tick, as a share */
    double period, late;  /* the most by which a tick shows late */
    double batched;       /* the share of ticks that show only with the next */
    double read_s;        /* what reading the counter takes on the real clock. Other queries take a fifth of it. */
    double counter_scale; /* 1 for a counter that is right */
    double since, true_j, reading_s;
    double counted_j[TICKS], drawn_j[TICKS]; /* up to each recent tick */
} Card;

typedef struct {
    unsigned pid;
    unsigned long long time;
    unsigned percent, others[3];
} Sample;

typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned instances[2];
} Process;

typedef struct {
    unsigned pid;
    unsigned long long bytes;
} OldProcess;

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

/* From 0 to 1, and the same each time for one tick. */
static double chance(unsigned long long tick, unsigned salt) {
    unsigned long long bits = (tick * 3 + salt) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9ULL;
    return ((bits ^ bits >> 29) >> 11) / 9007199254740992.0;
}

static int is_batched(Card *card, long long tick) {
    return chance(tick, 0) < card->batched && chance(tick - 1, 0) >= card->batched;
}

static long long shown_tick(Card *card) {
    long long tick = card->since / card->period;
    while (is_batched(card, tick) || card->since < tick * card->period + card->late * chance(tick, 1)) tick--;
    return tick;
}

/* Brings the counter up to now, then changes the power unless `watts` is negative. */
double advance_card(Card *card, double watts) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    double at = now();
    if (!card->since) card->since = at - 2 - 3 * card->period;
    for (long long tick = (long long)(card->since / card->period) + 1; tick <= (long long)(at / card->period); tick++) {
        int here = tick % TICKS, before = (tick - 1) % TICKS;
        card->drawn_j[here] = card->true_j + card->watts * (tick * card->period - card->since);
        double error = card->noise * (2 * chance(tick, 2) - 1), scale = card->is_stuck ? 0 : card->counter_scale;
        card->counted_j[here] = card->counted_j[before] + (card->drawn_j[here] - card->drawn_j[before]) * (1 + error) * scale;
    }
    card->true_j += card->watts * (at - card->since);
    card->since = at;
    if (watts >= 0) card->watts = watts;
    double shown_j = card->counted_j[shown_tick(card) % TICKS];
    pthread_mutex_unlock(&lock);
    return shown_j;
}

static double mean_watts(Card *card, double seconds) {
    advance_card(card, -1);
    if (card->is_unaveraged) return card->watts;
    long long tick = card->since / card->period, ticks = seconds > card->period ? seconds / card->period + 0.5 : 1;
    return (card->drawn_j[tick % TICKS] - card->drawn_j[(tick - ticks) % TICKS]) / (ticks * card->period);
}

static void take_time(Card *card, double share) {
    card->reading_s += card->read_s * share;
    if (!simulated_now) usleep(card->read_s * share * 1e6);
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

int nvmlDeviceGetName(Card *card, char *out, unsigned size) {
    snprintf(out, size, card->model ? "Fake GPU %u" : "Fake GPU", card->model);
    return 0;
}

int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) {
    snprintf(out, size, "GPU-%dabc-0000", (int)(card - cards));
    return 0;
}

int nvmlDeviceGetTotalEnergyConsumption(Card *card, unsigned long long *millijoules) {
    while (*(volatile unsigned *)&card->hangs) usleep(1000);
    card->reads++;
    take_time(card, 1);
    *millijoules = 5000 + 1000 * advance_card(card, -1);
    return card->energy_status;
}

int nvmlDeviceGetPowerUsage(Card *card, unsigned *milliwatts) {
    take_time(card, 0.2);
    *milliwatts = mean_watts(card, 1) * 1000 + 0.5;
    return card->power_status;
}

/* Without instant power, the call succeeds, and the field fails and reads 0. */
int nvmlDeviceGetFieldValues(Card *card, int count, Field *fields) {
    take_time(card, 0.2);
    fields[0].status = card->has_instant_power ? card->power_status : 3;
    fields[0].value = fields[0].status ? 0 : mean_watts(card, 0) * 1000 + 0.5;
    return 0;
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned *rates) {
    take_time(card, 0.2);
    rates[0] = card->percent;
    rates[1] = 0;
    return 0;
}

int nvmlDeviceGetMemoryInfo(Card *card, unsigned long long *total_free_used) {
    take_time(card, 0.2);
    total_free_used[0] = 16ULL << 30;
    total_free_used[1] = (16ULL << 30) - card->used_bytes;
    total_free_used[2] = card->used_bytes;
    return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, unsigned long long *mask) { *mask = card->throttles; return 0; }
int nvmlDeviceGetCurrentClocksEventReasons(Card *card, unsigned long long *mask) { *mask = card->throttles; return 0; }

/* Every version of an entry starts with the id. */
static int list_processes(Card *card, int is_compute, unsigned *count, void *entries, size_t size) {
    unsigned room = *count, ids[] = {card->process, card->second_process};
    unsigned named = is_compute ? (card->process != 0) + (card->second_process != 0) : 0;
    take_time(card, 0.2);
    *count = named + card->desktop_processes;
    if (*count > room) return 7;
    for (unsigned number = 0; number < *count; number++)
        *(unsigned *)((char *)entries + number * size) = number < named ? ids[number] : FIRST_DESKTOP_ID + number - named;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *count, Process *out) { return list_processes(card, 1, count, out, sizeof *out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card *card, unsigned *count, Process *out) { return list_processes(card, 0, count, out, sizeof *out); }
int nvmlDeviceGetComputeRunningProcesses(Card *card, unsigned *count, OldProcess *out) { return list_processes(card, 1, count, out, sizeof *out); }
int nvmlDeviceGetGraphicsRunningProcesses(Card *card, unsigned *count, OldProcess *out) { return list_processes(card, 0, count, out, sizeof *out); }

int nvmlDeviceGetProcessUtilization(Card *card, Sample *samples, unsigned *count, unsigned long long since) {
    if (!card->percents[0] && !card->percents[1]) return 3;
    *count = 2;
    if (!samples) return 7;
    samples[0] = (Sample){card->process, since + 1, card->percents[0]};
    samples[1] = (Sample){card->second_process ? card->second_process : FIRST_DESKTOP_ID, since + 1, card->percents[1]};
    return 0;
}

/* Only other tools ask for these. */
int nvmlDeviceGetArchitecture(Card *card, unsigned *architecture) { *architecture = 7; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(Card *card, unsigned *milliwatts) { *milliwatts = 300000; return 0; }
int nvmlDeviceGetTemperature(Card *card, int sensor, unsigned *celsius) { *celsius = 40; return 0; }
int nvmlDeviceGetTemperatureV(Card *card, int *version_sensor_celsius) { version_sensor_celsius[2] = 40; return 0; }
int nvmlDeviceGetComputeMode(Card *card, unsigned *mode) { *mode = 0; return 0; }
int nvmlDeviceGetC2cModeInfoV(Card *card, void *info) { return 3; }
