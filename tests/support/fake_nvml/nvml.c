/* A libnvidia-ml.so.1 with three cards: one that works, one that is lost, and one whose calls never return.
 * Functions that are not here are missing, as on an old driver. Card 0 reports the Xid written to $FAKE_XID_FILE. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned instance, compute; } process;
typedef struct { long card; u64 type, data; unsigned instance, compute; } event;

#define CHECK(card) do { if (card == 2) return LOST; while (card == 3) sleep(1); } while (0)

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.0"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return OK; }
int nvmlDeviceGetName(long card, char *text, unsigned size) { CHECK(card); snprintf(text, size, "Fake [b]"); return OK; }
int nvmlDeviceGetUUID(long card, char *text, unsigned size) {
    CHECK(card);
    snprintf(text, size, "GPU-00000000-0000-0000-0000-000000000000");
    return OK;
}
int nvmlDeviceGetPerformanceState(long card, unsigned *state) { CHECK(card); *state = 0; return OK; }
int nvmlDeviceGetMemoryInfo(long card, u64 *memory) { memory[0] = 80ULL << 30; memory[2] = 60ULL << 30; return OK; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) { rates[0] = 97; rates[1] = 40; return OK; }
int nvmlDeviceGetPowerUsage(long card, unsigned *milliwatts) { *milliwatts = 350000; return OK; }
int nvmlDeviceGetFanSpeed(long card, unsigned *speed) { return NOT_SUPPORTED; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long card, u64 *reasons) { *reasons = 0x5; return OK; }
int nvmlDeviceGetTotalEccErrors(long card, unsigned kind, unsigned counter, u64 *count) { *count = 2 * kind; return OK; }
int nvmlDeviceGetMigMode(long card, unsigned *current, unsigned *pending) { *current = *pending = 1; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long card, unsigned *count) { *count = 1; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long card, unsigned index, long *instance) { *instance = 9; return OK; }
int nvmlDeviceGetNvLinkState(long card, unsigned link, unsigned *active) { *active = link; return link < 2 ? OK : NOT_SUPPORTED; }

/* Pids from another namespace, one of them with no figure for its memory. */
int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, process *list) {
    *count = 2;
    if (!list) return INSUFFICIENT_SIZE;
    list[0] = (process){4000001, 50ULL << 30};
    list[1] = (process){4000002, ~0ULL};
    return OK;
}

int nvmlEventSetCreate(long **set) { *set = calloc(1, sizeof(long)); return OK; }
int nvmlDeviceRegisterEvents(long card, u64 types, long *set) { CHECK(card); *set = card; return OK; }
int nvmlEventSetWait_v2(long *set, event *found, unsigned milliseconds) {
    const char *path = getenv("FAKE_XID_FILE");
    FILE *file = fopen(path, "r");
    int got = file && fscanf(file, "%llu", &found->data) == 1;
    if (file) fclose(file);
    if (got) return unlink(path), OK;
    usleep(20000);
    return TIMEOUT;
}
