/* A libnvidia-ml.so.1 whose cards all work and report everything. Every figure is made up.
 *
 * $FAKE_CARDS is how many there are. The file $FAKE_PIDS_FILE lists the processes on them, dealt out in turn.
 * Card 1 is throttled by heat, and card 0 reports the Xid written to $FAKE_XID_FILE. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, MAX_PIDS = 256 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned instance, compute; } process;
typedef struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } share;
typedef struct { long card; u64 type, data; unsigned instance, compute; } event;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory;
typedef struct { char legacy[16]; unsigned numbers[5]; char id[32]; } bus;
typedef struct { unsigned id, result; double value; char *names[3]; } metric;
typedef struct { unsigned version, count; void *first, *second; metric metrics[1]; } metrics;

static unsigned cards(void) { return atoi(getenv("FAKE_CARDS")); }

/* High, with a dip now and then, as between epochs. */
static unsigned load(long card) {
    unsigned tick = time(NULL) + 2 * card;
    return (tick % 17 == 0 ? 55 : card == 2 ? 78 : 92) + (tick * 2654435761u >> 16) % 8;
}

static unsigned pids_on(long card, unsigned *pids) {
    FILE *file = getenv("FAKE_PIDS_FILE") ? fopen(getenv("FAKE_PIDS_FILE"), "r") : NULL;
    unsigned pid, count = 0;
    for (unsigned turn = 0; file && count < MAX_PIDS && fscanf(file, "%u", &pid) == 1; turn++)
        if (turn % cards() == card - 1) pids[count++] = pid;
    if (file) fclose(file);
    return count;
}

#define FIGURE(name, value) int nvmlDeviceGet##name(long card, unsigned *out) { *out = (value); return OK; }
#define FIGURE_OF(name, value) int nvmlDeviceGet##name(long card, unsigned kind, unsigned *out) { *out = (value); return OK; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.0"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = cards(); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return OK; }
int nvmlDeviceGetName(long card, char *text, unsigned size) { snprintf(text, size, "Simulated GPU"); return OK; }
int nvmlDeviceGetUUID(long card, char *text, unsigned size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012ld", card - 1);
    return OK;
}
int nvmlDeviceGetPciInfo_v3(long card, bus *out) { snprintf(out->id, 32, "00000000:%02lX:00.0", card); return OK; }
int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) { *major = 9, *minor = 0; return OK; }
int nvmlDeviceGetMemoryInfo_v2(long card, memory *out) { out->total = 80ULL << 30, out->used = (60ULL + card) << 30; return OK; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) { rates[0] = load(card), rates[1] = rates[0] / 2; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long card, u64 *reasons) { *reasons = card == 2 ? 0x20 : 0; return OK; }
int nvmlDeviceGetTotalEccErrors(long card, unsigned kind, unsigned counter, u64 *count) { *count = 0; return OK; }
int nvmlDeviceGetEncoderUtilization(long card, unsigned *use, unsigned *period) { *use = 0; return OK; }
int nvmlDeviceGetDecoderUtilization(long card, unsigned *use, unsigned *period) { *use = 3; return OK; }
int nvmlDeviceGetNvLinkState(long card, unsigned link, unsigned *active) { *active = 1; return link < 12 ? OK : NOT_SUPPORTED; }
FIGURE(PerformanceState, 0)
FIGURE(PowerUsage, 90000 + 5500 * load(card))
FIGURE(EnforcedPowerLimit, 700000)
FIGURE(FanSpeed, card == 2 ? 100 : 62)
FIGURE(CurrPcieLinkGeneration, 5)
FIGURE(CurrPcieLinkWidth, card == 2 ? 8 : 16)
FIGURE(MaxPcieLinkGeneration, 5)
FIGURE(MaxPcieLinkWidth, 16)
FIGURE(PersistenceMode, 1)
FIGURE(DisplayActive, 0)
FIGURE(ComputeMode, 0)
int nvmlDeviceGetTemperatureV(long card, int *fields) { fields[2] = (card == 2 ? 79 : 55) + load(card) / 9; return OK; }
FIGURE_OF(TemperatureThreshold, 87)
FIGURE_OF(ClockInfo, kind == 2 ? 2619 : card == 2 ? 1410 : 1980)
FIGURE_OF(MaxClockInfo, kind == 2 ? 2619 : 1980)
FIGURE_OF(PcieThroughput, (kind ? 9000 : 700) * load(card))

int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, process *list) {
    unsigned pids[MAX_PIDS], found = pids_on(card, pids), room = *count;
    *count = found;
    if (found > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < found; at++) list[at] = (process){pids[at], ((59ULL + card) << 30) / found};
    return OK;
}
int nvmlDeviceGetProcessUtilization(long card, share *list, unsigned *count, u64 since) {
    unsigned pids[MAX_PIDS], found = pids_on(card, pids), room = *count;
    *count = found;
    if (!list || found > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < found; at++) list[at] = (share){pids[at], since + 1, load(card) / found, load(card) / 2 / found};
    return OK;
}

int nvmlGpmQueryDeviceSupport(long card, unsigned *support) { support[1] = 1; return OK; }
int nvmlGpmSampleAlloc(long **sample) { *sample = malloc(sizeof(long)); return OK; }
int nvmlGpmSampleGet(long card, long *sample) { *sample = card; return OK; }
int nvmlGpmMetricsGet(metrics *request) { request->metrics[0].value = 0.6 * load(*(long *)request->second); return OK; }

int nvmlEventSetCreate(long **set) { *set = calloc(1, sizeof(long)); return OK; }
int nvmlDeviceRegisterEvents(long card, u64 types, long *set) { *set = card; return OK; }
int nvmlEventSetWait_v2(long *set, event *found, unsigned milliseconds) {
    const char *path = getenv("FAKE_XID_FILE");
    FILE *file = *set == 1 && path ? fopen(path, "r") : NULL;
    int got = file && fscanf(file, "%llu", &found->data) == 1;
    if (file) fclose(file);
    if (got) return unlink(path), OK;
    usleep(1000 * milliseconds);
    return TIMEOUT;
}
