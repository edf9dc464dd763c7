/* Preloaded in every VM. slurmd takes the amount of memory from sysconf, which asks the kernel and so would give the
   host's. This answers from /proc/meminfo, which the lab replaces. */

#include <stdio.h>
#include <unistd.h>

extern long __sysconf(int name);

long sysconf(int name) {
    long kib = 0;
    FILE *meminfo = name == _SC_PHYS_PAGES ? fopen("/proc/meminfo", "re") : NULL;
    if (meminfo) {
        if (fscanf(meminfo, "MemTotal: %ld", &kib) != 1) {
            kib = 0;
        }
        fclose(meminfo);
    }
    return kib > 0 ? kib / (__sysconf(_SC_PAGESIZE) / 1024) : __sysconf(name);
}
