// The C peer. test_languages.py says what each role does.

#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DESCRIPTOR = 7, ARRAY = 100, LONGEST = 3000000 };

static uint8_t bytes[LONGEST];
static nw_sender* tx;
static nw_receiver* rx;

static void expect(int holds) {
    if (!holds) {
        (void)fprintf(stderr, "failed; the last error: %s\n", nw_error_message());
        exit(1);
    }
}

static void must(nw_status status) { expect(status == NW_OK); }

static const void* reversed(const uint8_t* data, size_t size) {
    expect(size <= LONGEST);
    for (size_t index = 0; index < size; ++index) {
        bytes[index] = data[size - 1 - index];
    }
    return bytes;
}

static void send_array(const nw_array* layout, const uint16_t* items, int factor) {
    nw_loan* loan = NULL;
    void* place = NULL;
    size_t size = 0;
    must(nw_array_size(layout, &size));
    must(nw_sender_loan(tx, size, &loan));
    must(nw_array_write(layout, loan, &place));
    for (size_t index = 0; index < layout->shape[0] * layout->shape[1]; ++index) {
        ((uint16_t*)place)[index] = (uint16_t)(factor * items[index]);
    }
    must(nw_sender_send_loan(tx, &loan, ARRAY, NW_FOREVER));
}

static const uint16_t* read_array(const nw_message* message, nw_array* layout) {
    const void* items = NULL;
    must(nw_array_read(nw_message_data(message), nw_message_size(message), layout, &items));
    expect(strcmp(layout->dtype, "<u2") == 0 && layout->ndim == 2);
    return items;
}

static void answer(void) {
    nw_message* message = NULL;
    nw_status status = NW_OK;
    while ((status = nw_receiver_recv(rx, NW_FOREVER, &message)) == NW_OK) {
        const size_t size = nw_message_size(message);
        const uint8_t tag = nw_message_tag(message);
        if (tag == ARRAY) {
            nw_array layout;
            send_array(&layout, read_array(message, &layout), 2);
        } else {
            must(nw_sender_send(tx, reversed(nw_message_data(message), size), size,
                                (uint8_t)(tag + 1), NW_FOREVER));
        }
        nw_message_free(message);
    }
    expect(status == NW_CLOSED);
}

static void ask(void) {
    static uint8_t sent[LONGEST];
    const size_t sizes[] = {0, 1, 32, 1000, 70000, LONGEST};
    const uint16_t numbers[] = {1000, 1001, 1002, 1003, 1004, 1005};
    nw_array layout = {"<u2", 2, 2, {2, 3}};
    nw_message* reply = NULL;
    for (size_t index = 0; index < LONGEST; ++index) {
        sent[index] = (uint8_t)(index % 251);
    }
    for (uint8_t tag = 0; tag < 6; ++tag) {
        must(nw_sender_send(tx, sent, sizes[tag], tag, NW_FOREVER));
        must(nw_receiver_recv(rx, NW_FOREVER, &reply));
        expect(nw_message_tag(reply) == tag + 1 && nw_message_size(reply) == sizes[tag]);
        expect(memcmp(reversed(nw_message_data(reply), sizes[tag]), sent, sizes[tag]) == 0);
        nw_message_free(reply);
    }
    send_array(&layout, numbers, 1);
    must(nw_receiver_recv(rx, NW_FOREVER, &reply));
    expect(read_array(reply, &layout)[5] == 2010 && layout.shape[0] == 2 && layout.shape[1] == 3);
    nw_message_free(reply);
    puts("ok");
}

static void work(const char* address) {
    nw_server* server = NULL;
    nw_request* request = NULL;
    must(nw_server_open(address, &server));
    must(nw_server_recv(server, NW_FOREVER, &request));
    const size_t size = nw_request_size(request);
    must(nw_request_reply(request, reversed(nw_request_data(request), size), size));
    nw_request_free(request);
    nw_server_close(server);
}

static void call(const char* address) {
    nw_client* client = NULL;
    nw_message* reply = NULL;
    must(nw_client_open(address, &client));
    must(nw_client_call(client, "ko", 2, NW_FOREVER, &reply));
    printf("%.*s\n", (int)nw_message_size(reply), (const char*)nw_message_data(reply));
    nw_message_free(reply);
    nw_client_close(client);
}

static void give(const char* address) {
    const nw_bytes batch[] = {{"o", 1}, {"k", 1}};
    const int fd = STDOUT_FILENO;
    must(nw_sender_open(address, &tx));
    must(nw_sender_send_batch(tx, batch, 2, NW_FOREVER, NULL));
    must(nw_sender_send_with_fds_timeout(tx, "\n", 1, &fd, 1, DESCRIPTOR, NW_FOREVER));
}

static void take(const char* address) {
    char line[3];
    int fds[NW_MAX_FDS];
    size_t count = 0;
    must(nw_receiver_open(address, &rx));
    for (size_t index = 0; index < sizeof line; ++index) {
        nw_message* message = NULL;
        must(nw_receiver_recv(rx, NW_FOREVER, &message));
        must(nw_message_take_fds(message, fds, &count));
        expect(nw_message_size(message) == 1);
        expect(count == 0 || nw_message_tag(message) == DESCRIPTOR);
        line[index] = *(const char*)nw_message_data(message);
        nw_message_free(message);
    }
    expect(count == 1 && write(fds[0], line, sizeof line) == sizeof line);
}

int main(int argc, const char** argv) {
    nw_listener* listener = NULL;
    int child = 0;
    int status = 0;
    expect(argc >= 3);
    if (strcmp(argv[1], "answer") == 0) {
        must(nw_parent(&tx, &rx));
        answer();
    } else if (strcmp(argv[1], "listen") == 0) {
        must(nw_listen(argv[2], &listener));
        must(nw_listener_accept(listener, NW_FOREVER, &tx, &rx));
        nw_listener_close(listener);
        answer();
    } else if (strcmp(argv[1], "ask") == 0) {
        must(nw_connect(argv[2], &tx, &rx));
        ask();
    } else if (strcmp(argv[1], "spawn") == 0) {
        must(nw_spawn(argv + 3, argv[2], &child, &tx, &rx));
        ask();
    } else if (strcmp(argv[1], "give") == 0) {
        give(argv[2]);
    } else if (strcmp(argv[1], "take") == 0) {
        take(argv[2]);
    } else if (strcmp(argv[1], "work") == 0) {
        work(argv[2]);
    } else {
        call(argv[2]);
    }
    nw_sender_close(tx);
    nw_receiver_close(rx);
    expect(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
