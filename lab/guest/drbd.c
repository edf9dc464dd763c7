/* Stands in for drbdsetup, drbdmeta, losetup and modprobe on a controller, which has neither block devices nor a kernel
 * of its own. It passes its words to the lab, whose answer begins with the exit status as one digit. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

int main(int argc, char **argv) {
    struct sockaddr_un address = {AF_UNIX, "/var/lib/oneburst-lab-drbd"};
    int lab = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(lab, (struct sockaddr *)&address, sizeof address) != 0) {
        perror("cannot reach the lab");
        return 1;
    }
    dprintf(lab, "%s", program_invocation_short_name);
    for (int word = 1; word < argc; word++) {
        dprintf(lab, " %s", argv[word]);
    }
    shutdown(lab, SHUT_WR);

    FILE *answer = fdopen(lab, "r");
    int status = fgetc(answer) == '0' ? 0 : 1;
    for (int byte = fgetc(answer); byte != EOF; byte = fgetc(answer)) {
        putchar(byte);
    }
    return status;
}
