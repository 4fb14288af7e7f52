/* Preloaded into the worker, to emulate a kernel with Landlock version ABI (0 for none), and
   without namespaces unless NAMESPACES is 1. It rejects the arguments that such a kernel would. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>

enum { CREATE_RULESET = 444, RESTRICT_SELF = 446, MOUNT_SETATTR = 442 };

static const int abi = ABI;

static long fail_with(int error) {
    errno = error;
    return -1;
}

long syscall(long number, ...) {
    long args[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) args[i] = va_arg(list, long);
    va_end(list);
    if (!abi && (number == MOUNT_SETATTR || (number >= CREATE_RULESET && number <= RESTRICT_SELF)))
        return fail_with(ENOSYS);
    if (number == CREATE_RULESET) {
        if (args[2] == 1) return abi;
        const uint64_t *attributes = (uint64_t *)args[0];
        int right_count = 13 + (abi >= 2) + (abi >= 3) + (abi >= 5) + (abi >= 9);
        if (attributes[0] >> right_count) return fail_with(EINVAL);
        if ((abi < 4 && attributes[1]) || (abi < 6 && attributes[2])) return fail_with(E2BIG);
    }
    long (*next_function)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return next_function(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}

int unshare(int flags) {
    int (*next_function)(int) = dlsym(RTLD_NEXT, "unshare");
    return NAMESPACES ? next_function(flags) : fail_with(EPERM);
}
