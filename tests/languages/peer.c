// The C peer. test_languages.py says what each role does.

#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DESCRIPTOR = 7, ARRAY = 100, PARTS = 101, ARRAYS = 102, LONGEST = 3000000 };

static const char META[] = "{\"frame\":7}";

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

static int is_same(nw_bytes found, const void* data, size_t size) {
    return found.size == size && memcmp(found.data, data, size) == 0;
}

static nw_parts* read_parts(const nw_message* message) {
    nw_parts* parts = NULL;
    must(nw_parts_read(nw_message_data(message), nw_message_size(message), &parts));
    expect(nw_parts_count(parts) == 3);
    return parts;
}

static nw_arrays* read_arrays(const nw_message* message) {
    nw_arrays* arrays = NULL;
    must(nw_arrays_read(nw_message_data(message), nw_message_size(message), &arrays));
    expect(nw_arrays_count(arrays) == 2 && is_same(nw_arrays_meta(arrays), META, strlen(META)));
    return arrays;
}

static void send_two_arrays(const nw_named_array* arrays, const void* const* items) {
    nw_loan* loan = NULL;
    void* places[2];
    size_t size = 0;
    must(nw_arrays_size(arrays, 2, META, &size));
    must(nw_sender_loan(tx, size, &loan));
    must(nw_arrays_write(arrays, 2, META, loan, places));
    for (size_t index = 0; index < 2; ++index) {
        const nw_array* array = &arrays[index].array;
        size = array->item_size;
        for (size_t axis = 0; axis < array->ndim; ++axis) {
            size *= array->shape[axis];
        }
        memcpy(places[index], items[index], size);
    }
    must(nw_sender_send_loan(tx, &loan, ARRAYS, NW_FOREVER));
}

static void answer_parts(const nw_message* message) {
    nw_parts* parts = read_parts(message);
    const nw_bytes back[] = {nw_parts_get(parts, 2), nw_parts_get(parts, 1),
                             nw_parts_get(parts, 0)};
    must(nw_sender_send_parts(tx, back, 3, PARTS, NW_FOREVER));
    nw_parts_free(parts);
}

static void answer_arrays(const nw_message* message) {
    nw_arrays* arrays = read_arrays(message);
    nw_named_array back[2];
    const void* items[2];
    must(nw_arrays_get(arrays, 1, &back[0], &items[0]));
    must(nw_arrays_get(arrays, 0, &back[1], &items[1]));
    send_two_arrays(back, items);
    nw_arrays_free(arrays);
}

static void ask_with_parts(void) {
    const nw_bytes sent[] = {{"head", 4}, {"", 0}, {memset(bytes, 7, 70000), 70000}};
    nw_message* reply = NULL;
    must(nw_sender_send_parts(tx, sent, 3, PARTS, NW_FOREVER));
    must(nw_receiver_recv(rx, NW_FOREVER, &reply));
    nw_parts* parts = read_parts(reply);
    for (size_t index = 0; index < 3; ++index) {
        expect(is_same(nw_parts_get(parts, 2 - index), sent[index].data, sent[index].size));
    }
    nw_parts_free(parts);
    nw_message_free(reply);
}

static void ask_with_arrays(void) {
    const uint8_t rgb[] = {1, 2, 3};
    const float depth[] = {0.5F, 1.5F};
    const nw_named_array sent[] = {{"rgb", {"|u1", 1, 2, {1, 3}}}, {"depth", {"<f4", 4, 1, {2}}}};
    const void* items[] = {rgb, depth};
    nw_message* reply = NULL;
    nw_array array;
    send_two_arrays(sent, items);
    must(nw_receiver_recv(rx, NW_FOREVER, &reply));
    nw_arrays* arrays = read_arrays(reply);
    must(nw_arrays_find(arrays, "rgb", &array, &items[0]));
    expect(array.ndim == 2 && array.shape[1] == 3 && memcmp(items[0], rgb, sizeof rgb) == 0);
    must(nw_arrays_find(arrays, "depth", &array, &items[1]));
    expect(strcmp(array.dtype, "<f4") == 0 && ((const float*)items[1])[1] == 1.5F);
    nw_arrays_free(arrays);
    nw_message_free(reply);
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
        } else if (tag == PARTS) {
            answer_parts(message);
        } else if (tag == ARRAYS) {
            answer_arrays(message);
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
    ask_with_parts();
    ask_with_arrays();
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
