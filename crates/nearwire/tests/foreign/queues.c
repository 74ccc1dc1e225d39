/* Takes one message from a kernel queue, and answers in capitals with the next priority or type. */
#include <ctype.h>
#include <fcntl.h>
#include <mqueue.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/msg.h>
#include <sys/types.h>

enum { LONGEST = 8192, DECIMAL = 10 };

static void capitalise(char *text, ssize_t length) {
    for (ssize_t i = 0; i < length; i++) {
        text[i] = (char)toupper((unsigned char)text[i]);
    }
}

static int answer_posix(const char *name) {
    char text[LONGEST];
    unsigned priority = 0;
    mqd_t queue = mq_open(name, O_RDWR);
    ssize_t length = mq_receive(queue, text, sizeof text, &priority);
    capitalise(text, length);
    return length < 0 || mq_send(queue, text, (size_t)length, priority + 1) != 0;
}

static int answer_system_v(const char *key) {
    struct {
        long type;
        char text[LONGEST];
    } message;
    int queue = msgget((key_t)strtoul(key, NULL, DECIMAL), 0);
    ssize_t length = msgrcv(queue, &message, sizeof message.text, 0, 0);
    if (length < 0) {
        return 1;
    }
    capitalise(message.text, length);
    message.type++;
    return msgsnd(queue, &message, (size_t)length, 0) != 0;
}

int main(int argc, char **argv) {
    if (argc != 3 || (strcmp(argv[1], "mq") == 0 ? answer_posix : answer_system_v)(argv[2])) {
        perror("queues mq NAME | queues sysv KEY");
        return 1;
    }
    return 0;
}
