/* The few calls of NVIDIA's management library that the worker agent makes. A GPU is a /dev/nvidiaN. */

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
enum { UNCORRECTED = 1 };

static int exists(unsigned minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%u", minor);
    return access(path, F_OK) == 0;
}

/* Faults strike the first GPU. */
static int is_struck(void *device, const char *fault) { return (uintptr_t)device == 1 && access(fault, F_OK) == 0; }

static int is_lost(void *device) { return is_struck(device, "/run/nvidia-gpu-lost"); }

static int copy(const char *text, char *buffer, unsigned size) {
    return (unsigned)snprintf(buffer, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

/* A version mismatch is what a driver update without a reboot leaves behind. */
int nvmlInit_v2(void) { return access("/run/nvidia-driver-broken", F_OK) == 0 ? VERSION_MISMATCH : SUCCESS; }

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; exists(*count); ++*count) {
    }
    return SUCCESS;
}

/* A handle is the minor number plus one, so that none is null. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)((uintptr_t)index + 1);
    return !exists(index) ? INVALID_ARGUMENT : is_lost(*device) ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetMinorNumber(void *device, unsigned *minor) {
    *minor = (unsigned)((uintptr_t)device - 1);
    return device ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(void *device, char *name, unsigned size) {
    return device ? copy("NVIDIA H100 80GB HBM3", name, size) : INVALID_ARGUMENT;
}

/* Each GPU is near the first CPU of its socket alone, which is less than Slurm can be told. */
int nvmlDeviceGetCpuAffinity(void *device, unsigned words, unsigned long *cpus) {
    const unsigned bits = 8 * sizeof *cpus;
    unsigned near = 0;
    FILE *list = fopen("/run/lab/gpu-cpus", "re");
    for (uintptr_t line = 0; list && line < (uintptr_t)device && fscanf(list, "%u", &near) == 1; line++) {
    }
    if (list) {
        fclose(list);
    }
    for (unsigned word = 0; word < words; word++) {
        cpus[word] = word == near / bits ? 1UL << near % bits : 0;
    }
    return device && words ? SUCCESS : INVALID_ARGUMENT;
}

/* A test makes a GPU's MIG instances by writing the driver's files for them, and switches the mode on with this one. */
int nvmlDeviceGetMigMode(void *device, unsigned *current, unsigned *pending) {
    *current = *pending = is_struck(device, "/run/nvidia-gpu-mig");
    return device ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetTotalEccErrors(void *device, int kind, int since, unsigned long long *count) {
    (void)since;
    *count = kind == UNCORRECTED && is_struck(device, "/run/nvidia-gpu-ecc");
    return !device ? INVALID_ARGUMENT : is_lost(device) ? GPU_IS_LOST : SUCCESS;
}

const char *nvmlErrorString(int code) {
    switch (code) {
    case SUCCESS: return "Success";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case GPU_IS_LOST: return "GPU is lost";
    case VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}
