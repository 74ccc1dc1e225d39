// The C API as a C program sees it. The C++ suite covers the rest through its thin layer.

#include <errno.h>
#include <fcntl.h>
#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void check(int holds, int line, const char* text) {
    if (!holds) {
        (void)fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, text, nw_error_message());
        exit(1);
    }
}

#define CHECK(condition) check((condition), __LINE__, #condition)
#define OK(call) CHECK((call) == NW_OK)
#define REFUSED(call) CHECK((call) == NW_INVALID_ARGUMENT && nw_error_errno() == EINVAL)

static int says(const char* words) { return strstr(nw_error_message(), words) != NULL; }

static void a_null_handle_is_an_error(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    nw_request* request = NULL;
    nw_loan* loan = NULL;
    nw_sender_token* tx_token = NULL;
    nw_receiver_token* rx_token = NULL;
    nw_writer* writer = NULL;
    nw_reader* reader = NULL;
    const nw_waitable no_receiver = nw_receiver_waitable(NULL);
    const void* data = NULL;
    void* items = NULL;
    size_t size = 0;
    uint64_t call = 0;
    int fd = 0;
    int fds[NW_MAX_FDS];
    const nw_array array = {"|u1", 1, 0, {0}};

    REFUSED(nw_sender_send(NULL, "a", 1, 0, 0));
    CHECK(says("`sender` is null"));
    REFUSED(nw_sender_send_with_fds(NULL, "a", 1, NULL, 0));
    REFUSED(nw_sender_send_with_fds_timeout(NULL, "a", 1, NULL, 0, 0, 0));
    REFUSED(nw_sender_send_batch(NULL, NULL, 0, 0, NULL));
    REFUSED(nw_sender_loan(NULL, 1, &loan));
    REFUSED(nw_sender_send_loan(NULL, &loan, 0, 0));
    REFUSED(nw_sender_flush(NULL, 0));
    REFUSED(nw_sender_drain(NULL, 0));
    REFUSED(nw_sender_into_token(NULL, &tx_token));
    REFUSED(nw_sender_token_open(NULL, &tx));
    REFUSED(nw_receiver_recv(NULL, 0, &message));
    REFUSED(nw_receiver_recv_into(NULL, fds, sizeof fds, 0, &size));
    nw_receiver_abort(NULL);
    REFUSED(nw_receiver_descriptor(NULL, &fd));
    REFUSED(nw_receiver_into_token(NULL, &rx_token));
    REFUSED(nw_receiver_token_open(NULL, &rx));
    REFUSED(nw_listener_accept(NULL, 0, &tx, &rx));
    REFUSED(nw_listener_descriptor(NULL, &fd));
    REFUSED(nw_message_take_fds(NULL, fds, &size));
    REFUSED(nw_message_ack(NULL));
    REFUSED(nw_message_nack(NULL));
    REFUSED(nw_loan_truncate(NULL, 0));
    REFUSED(nw_publisher_send(NULL, "a", 1, 0, 0));
    REFUSED(nw_publisher_send_batch(NULL, NULL, 0, 0, NULL));
    REFUSED(nw_publisher_loan(NULL, 1, &loan));
    REFUSED(nw_publisher_send_loan(NULL, &loan, 0, 0));
    REFUSED(nw_publisher_flush(NULL, 0));
    REFUSED(nw_publisher_subscribers(NULL, &size));
    REFUSED(nw_publisher_wait_for_subscribers(NULL, 1, 0));
    REFUSED(nw_subscriber_recv(NULL, 0, &message));
    REFUSED(nw_subscriber_descriptor(NULL, &fd));
    REFUSED(nw_server_recv(NULL, 0, &request));
    REFUSED(nw_server_descriptor(NULL, &fd));
    REFUSED(nw_request_reply(NULL, "a", 1));
    REFUSED(nw_request_reject(NULL, "no"));
    REFUSED(nw_request_dismiss(NULL));
    REFUSED(nw_request_loan(NULL, 1, &loan));
    REFUSED(nw_request_reply_loan(NULL, &loan));
    REFUSED(nw_client_call(NULL, "a", 1, 0, &message));
    REFUSED(nw_client_loan(NULL, 1, 0, &loan));
    REFUSED(nw_client_call_loan(NULL, &loan, 0, &message));
    REFUSED(nw_client_start(NULL, "a", 1, 0, &call));
    REFUSED(nw_client_start_loan(NULL, &loan, 0, &call));
    REFUSED(nw_client_wait(NULL, 1, 0, &message));
    REFUSED(nw_client_wait_any(NULL, 0, &call));
    REFUSED(nw_client_try_wait_any(NULL, &call));
    REFUSED(nw_client_cancel(NULL, 1));
    REFUSED(nw_client_descriptor(NULL, &fd));
    REFUSED(nw_writer_open(NULL, 0, &writer));
    REFUSED(nw_writer_write(NULL, "a", 1, 0, &size));
    REFUSED(nw_writer_flush(NULL, 0));
    REFUSED(nw_writer_end(NULL, 0));
    REFUSED(nw_reader_open(NULL, 0, &reader));
    REFUSED(nw_reader_next(NULL, 0, &data, &size));
    REFUSED(nw_reader_into_receiver(NULL, &rx));
    REFUSED(nw_wait_set_new(NULL));
    REFUSED(nw_wait_set_wait(NULL, &no_receiver, 1, 0, &size));
    REFUSED(nw_names(NULL));
    REFUSED(nw_address_parse("shm", NULL));
    REFUSED(nw_capabilities_of("shm", NULL));
    REFUSED(nw_array_size(NULL, &size));
    REFUSED(nw_array_write(&array, NULL, &items));

    CHECK(!nw_message_data(NULL) && !nw_message_size(NULL) && !nw_message_tag(NULL));
    CHECK(!nw_message_missed(NULL) && !nw_subscriber_missed(NULL) && !nw_sender_max_message(NULL));
    CHECK(!nw_message_deliveries(NULL) && !nw_loan_data(NULL) && !nw_loan_size(NULL));
    CHECK(!nw_request_data(NULL) && !nw_request_size(NULL));
    CHECK(!nw_receiver_address(NULL) && !nw_listener_address(NULL) && !nw_sender_address(NULL));
    CHECK(!nw_publisher_address(NULL) && !nw_subscriber_address(NULL));
    CHECK(!nw_server_address(NULL) && !nw_client_address(NULL));
    CHECK(!nw_receiver_senders(NULL) && !nw_subscriber_publishers(NULL) &&
          !nw_server_clients(NULL));
    CHECK(!nw_name_list_size(NULL) && !nw_name_list_get(NULL, 0));
    CHECK(!nw_message_awaits_ack(NULL) && nw_receiver_may_be_ready(NULL));

    OK(nw_sender_close(NULL));
    OK(nw_receiver_close(NULL));
    OK(nw_listener_close(NULL));
    OK(nw_publisher_close(NULL));
    nw_sender_abort(NULL);
    nw_publisher_abort(NULL);
    nw_subscriber_close(NULL);
    nw_server_close(NULL);
    nw_client_close(NULL);
    OK(nw_writer_close(NULL));
    nw_reader_close(NULL);
    nw_message_free(NULL);
    nw_request_free(NULL);
    nw_loan_free(NULL);
    nw_sender_token_free(NULL);
    nw_receiver_token_free(NULL);
    nw_wait_set_free(NULL);
    nw_name_list_free(NULL);
    nw_address_free(NULL);
    nw_capabilities_free(NULL);
}

static void a_bad_argument_is_an_error_and_costs_no_message(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    nw_loan* loan = NULL;
    const char* no_words[] = {NULL};
    const int closed[] = {-1, 999};
    const nw_array deep = {"|u1", 1, NW_MAX_DIMENSIONS + 1, {0}};
    size_t size = 0;
    int pid = 0;

    REFUSED(nw_sender_open(NULL, &tx));
    REFUSED(nw_sender_open("shm://\xff", &tx));
    CHECK(says("not UTF-8"));
    REFUSED(nw_receiver_open("shm://a", NULL));
    REFUSED(nw_channel("shm", &tx, NULL));
    REFUSED(nw_spawn(NULL, "shm", &pid, &tx, &rx));
    REFUSED(nw_spawn(no_words, "shm", &pid, &tx, &rx));
    REFUSED(nw_array_size(&deep, &size));

    OK(nw_channel("shm", &tx, &rx));
    REFUSED(nw_sender_send(tx, NULL, 1, 0, 0));
    REFUSED(nw_sender_send(tx, "a", SIZE_MAX, 0, 0));
    REFUSED(nw_sender_send_loan(tx, &loan, 0, 0));
    REFUSED(nw_sender_send_with_fds(tx, "a", 1, closed, 1));
    REFUSED(nw_sender_send_with_fds(tx, "a", 1, closed + 1, 1));
    CHECK(nw_sender_loan(tx, SIZE_MAX, &loan) == NW_TOO_LARGE && !loan);
    OK(nw_sender_send(tx, NULL, 0, 9, 0));
    REFUSED(nw_receiver_recv(rx, 0, NULL));
    OK(nw_receiver_recv(rx, 0, &message));
    CHECK(nw_message_size(message) == 0 && nw_message_tag(message) == 9);
    nw_message_free(message);
    nw_sender_close(tx);
    nw_receiver_close(rx);
}

static void a_failure_has_a_code_a_message_and_an_errno(void) {
    char address[64];
    nw_receiver* rx = NULL;
    nw_receiver* second = NULL;
    nw_message* message = NULL;

    CHECK(nw_receiver_open("smh://jobs", &rx) == NW_INVALID_ADDRESS && says("shm"));
    CHECK(snprintf(address, sizeof address, "shm://c-api-%d", (int)getpid()) > 0);
    OK(nw_receiver_open(address, &rx));
    second = rx;
    CHECK(nw_receiver_open(address, &second) == NW_IN_USE && !second && says(address));
    CHECK(nw_error_errno() == EADDRINUSE && !*nw_error_reason());
    CHECK(nw_receiver_recv(rx, 1000, &message) == NW_TIMED_OUT && nw_error_errno() == ETIMEDOUT);
    nw_receiver_close(rx);
    CHECK(says("timed out"));
}

static void a_loan_that_finds_no_room_stays_with_the_caller(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    nw_loan* loan = NULL;

    OK(nw_channel("shm?capacity=4KiB", &tx, &rx));
    while (nw_sender_send(tx, "a", 1, 0, 0) == NW_OK) {
    }
    CHECK(nw_error_errno() == EAGAIN);
    OK(nw_sender_loan(tx, 100000, &loan));
    memset(nw_loan_data(loan), 7, nw_loan_size(loan));
    CHECK(nw_sender_send_loan(tx, &loan, 3, 0) == NW_FULL && nw_loan_size(loan) == 100000);
    while (nw_receiver_recv(rx, 0, &message) == NW_OK) {
        nw_message_free(message);
    }
    OK(nw_sender_send_loan(tx, &loan, 3, NW_FOREVER));
    CHECK(!loan);
    nw_sender_close(tx);
    OK(nw_receiver_recv(rx, NW_FOREVER, &message));
    nw_receiver_close(rx);
    CHECK(nw_message_tag(message) == 3 && ((const char*)nw_message_data(message))[99999] == 7);
    nw_message_free(message);
}

static void an_abort_comes_after_the_last_message_and_keeps_the_last_error(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;

    OK(nw_channel("unix", &tx, &rx));
    OK(nw_sender_send(tx, "a", 1, 0, NW_FOREVER));
    REFUSED(nw_sender_send(tx, NULL, 1, 0, 0));
    nw_sender_abort(tx);
    CHECK(says("`data` is null") && nw_error_missed() == 0);
    OK(nw_receiver_recv(rx, NW_FOREVER, &message));
    nw_message_free(message);
    CHECK(nw_receiver_recv(rx, NW_FOREVER, &message) == NW_PEER_LOST);
    OK(nw_receiver_close(rx));
}

static void a_job_stays_until_it_is_done(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* job = NULL;

    OK(nw_channel("file?capacity=4KiB", &tx, &rx));
    OK(nw_sender_send(tx, "a", 1, 0, 0));
    OK(nw_receiver_recv(rx, 0, &job));
    OK(nw_message_nack(job));
    nw_message_free(job);
    CHECK(nw_sender_drain(tx, 0) == NW_TIMED_OUT);
    OK(nw_receiver_recv(rx, NW_FOREVER, &job));
    CHECK(nw_message_deliveries(job) == 2 && nw_message_awaits_ack(job));
    OK(nw_message_ack(job));
    CHECK(!nw_message_awaits_ack(job));
    OK(nw_sender_drain(tx, 0));
    nw_message_free(job);
    OK(nw_sender_close(tx));
    OK(nw_receiver_close(rx));
}

static void a_bad_or_short_buffer_costs_no_message(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    char buffer[5];
    size_t size = 9;

    OK(nw_channel("shm", &tx, &rx));
    CHECK(nw_receiver_recv_into(rx, buffer, 5, 0, &size) == NW_TIMED_OUT);
    OK(nw_sender_send(tx, "hello", 5, 0, 0));
    OK(nw_sender_send(tx, NULL, 0, 0, 0));
    REFUSED(nw_receiver_recv_into(rx, NULL, 5, 0, &size));
    CHECK(says("`buffer` is null"));
    REFUSED(nw_receiver_recv_into(rx, buffer, SIZE_MAX, 0, &size));
    REFUSED(nw_receiver_recv_into(rx, buffer, 5, 0, NULL));
    CHECK(nw_receiver_recv_into(rx, NULL, 0, 0, &size) == NW_TOO_LARGE);
    CHECK(nw_receiver_recv_into(rx, buffer, 4, 0, &size) == NW_TOO_LARGE && says("5-byte"));
    OK(nw_receiver_recv_into(rx, buffer, 5, 0, &size));
    CHECK(size == 5 && memcmp(buffer, "hello", 5) == 0);
    OK(nw_receiver_recv_into(rx, NULL, 0, 0, &size));
    CHECK(size == 0);
    OK(nw_sender_close(tx));
    CHECK(nw_receiver_recv_into(rx, buffer, 5, NW_FOREVER, &size) == NW_CLOSED);
    OK(nw_receiver_close(rx));
}

static void a_batch_with_a_bad_message_sends_nothing(int64_t timeout) {
    size_t sent = 9;
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    const nw_bytes with_null[] = {{"a", 1}, {NULL, 1}};
    const nw_bytes with_large[] = {{"a", 1}, {"too long", 8}};
    const nw_bytes good[] = {{NULL, 0}, {"b", 1}, {"cc", 2}};

    OK(nw_channel("shm?max_message=4", &tx, &rx));
    REFUSED(nw_sender_send_batch(tx, NULL, 1, timeout, NULL));
    REFUSED(nw_sender_send_batch(tx, with_null, 2, timeout, &sent));
    CHECK(sent == 0);
    CHECK(nw_sender_send_batch(tx, with_large, 2, timeout, NULL) == NW_TOO_LARGE);
    OK(nw_sender_send_batch(tx, NULL, 0, timeout, NULL));
    OK(nw_sender_send_batch(tx, good, 3, timeout, &sent));
    CHECK(sent == 3);
    OK(nw_sender_close(tx));
    for (size_t size = 0; size < 3; ++size) {
        OK(nw_receiver_recv(rx, 0, &message));
        CHECK(nw_message_size(message) == size);
        nw_message_free(message);
    }
    CHECK(nw_receiver_recv(rx, NW_FOREVER, &message) == NW_CLOSED);
    OK(nw_receiver_close(rx));
}

static void descriptors_that_find_no_room_stay_with_the_caller(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    const int fd = open("/dev/null", O_RDONLY);
    int fds[NW_MAX_FDS];
    size_t count = 0;

    OK(nw_channel("shm?capacity=4KiB", &tx, &rx));
    while (nw_sender_send(tx, "a", 1, 0, 0) == NW_OK) {
    }
    CHECK(nw_sender_send_with_fds_timeout(tx, "b", 1, &fd, 1, 5, 0) == NW_FULL);
    CHECK(nw_sender_send_with_fds_timeout(tx, "b", 1, &fd, 1, 5, 1000000) == NW_TIMED_OUT);
    while (nw_receiver_recv(rx, 0, &message) == NW_OK) {
        CHECK(nw_message_tag(message) == 0);
        nw_message_free(message);
    }
    OK(nw_sender_send_with_fds(tx, "b", 1, &fd, 1));
    OK(nw_receiver_recv(rx, NW_FOREVER, &message));
    OK(nw_message_take_fds(message, fds, &count));
    CHECK(count == 1 && close(fds[0]) == 0 && close(fd) == 0);
    nw_message_free(message);
    OK(nw_sender_close(tx));
    OK(nw_receiver_close(rx));
}

static void a_wait_set_refuses_bad_sources_and_costs_no_message(void) {
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    nw_wait_set* set = NULL;
    size_t index = 9;

    OK(nw_channel("shm", &tx, &rx));
    OK(nw_wait_set_new(&set));
    OK(nw_sender_send(tx, "a", 1, 0, 0));
    const nw_waitable good = nw_receiver_waitable(rx);
    const nw_waitable bad[] = {nw_server_waitable(NULL),
                               nw_fd_waitable(-1),
                               nw_fd_waitable(999),
                               {0, 0, NULL},
                               {0, 0, tx},
                               good};
    for (size_t which = 0; which < sizeof bad / sizeof *bad; ++which) {
        const nw_waitable sources[] = {good, bad[which]};
        REFUSED(nw_wait_set_wait(set, sources, 2, 0, &index));
    }
    CHECK(says("the same end twice"));
    REFUSED(nw_wait_set_wait(set, NULL, 1, 0, &index));
    REFUSED(nw_wait_set_wait(set, &good, 1, 0, NULL));
    CHECK(nw_wait_set_wait(set, NULL, 0, NW_FOREVER, &index) == NW_INVALID_DATA);
    CHECK(nw_wait_set_wait(set, NULL, 0, 0, &index) == NW_TIMED_OUT && index == 9);

    OK(nw_wait_set_wait(set, &good, 1, NW_FOREVER, &index));
    nw_wait_set_free(set);
    OK(nw_receiver_recv(rx, 0, &message));
    CHECK(index == 0 && nw_message_size(message) == 1);
    nw_message_free(message);
    OK(nw_sender_close(tx));
    OK(nw_receiver_close(rx));
}

static void bad_parts_send_nothing_and_a_damaged_header_costs_only_its_message(void) {
    const nw_bytes good[] = {{"head", 4}, {NULL, 0}};
    const nw_bytes bad[] = {{"head", 4}, {NULL, 1}};
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_message* message = NULL;
    nw_message* cut = NULL;
    nw_parts* parts = NULL;
    nw_origin origin;

    REFUSED(nw_sender_send_parts(NULL, good, 2, 0, 0));
    REFUSED(nw_publisher_send_parts(NULL, good, 2, 0, 0));
    REFUSED(nw_client_call_parts(NULL, good, 2, 0, &message));
    REFUSED(nw_request_reply_parts(NULL, good, 2));
    REFUSED(nw_parts_read(NULL, 1, &parts));
    REFUSED(nw_message_origin(NULL, &origin));
    REFUSED(nw_request_origin(NULL, &origin));
    CHECK(nw_parts_count(NULL) == 0 && nw_parts_get(NULL, 0).data == NULL);
    nw_parts_free(NULL);

    OK(nw_channel("shm", &tx, &rx));
    REFUSED(nw_sender_send_parts(tx, NULL, 1, 0, 0));
    REFUSED(nw_sender_send_parts(tx, bad, 2, 0, 0));
    nw_bytes* many = calloc(NW_MAX_PARTS + 1, sizeof *many);
    const nw_status too_many = nw_sender_send_parts(tx, many, NW_MAX_PARTS + 1, 0, 0);
    free(many);
    CHECK(too_many == NW_TOO_LARGE);
    OK(nw_sender_send_parts(tx, good, 2, 7, NW_FOREVER));
    OK(nw_receiver_recv(rx, 0, &message));
    OK(nw_sender_send(tx, nw_message_data(message), 20, 0, NW_FOREVER));
    OK(nw_receiver_recv(rx, 0, &cut));
    CHECK(nw_parts_read(nw_message_data(cut), 20, &parts) == NW_INVALID_DATA && parts == NULL);
    OK(nw_message_origin(cut, &origin));
    CHECK(origin.sender != 0 && origin.sequence == 1 && origin.is_trusted);
    CHECK(origin.time_ns == 0 && origin.subject.data == NULL);
    nw_message_free(cut);

    OK(nw_parts_read(nw_message_data(message), nw_message_size(message), &parts));
    CHECK(nw_message_tag(message) == 7 && nw_parts_count(parts) == 2);
    CHECK(nw_parts_get(parts, 0).size == 4 && memcmp(nw_parts_get(parts, 0).data, "head", 4) == 0);
    CHECK(nw_parts_get(parts, 1).data != NULL && nw_parts_get(parts, 2).data == NULL);
    nw_message_free(message);
    nw_parts_free(parts);
    while (nw_sender_send_parts(tx, good, 2, 0, 0) == NW_OK) {
    }
    CHECK(nw_sender_send_parts(tx, good, 2, 0, 1000) == NW_TIMED_OUT);
    nw_sender_abort(tx);
    nw_receiver_abort(rx);
}

static void named_arrays_refuse_bad_arguments_and_damaged_headers(void) {
    const nw_named_array good = {"depth", {"<f4", 4, 1, {2}}};
    const nw_named_array nameless = {NULL, {"<f4", 4, 1, {2}}};
    nw_sender* tx = NULL;
    nw_receiver* rx = NULL;
    nw_loan* loan = NULL;
    nw_arrays* arrays = NULL;
    nw_named_array found;
    void* place = NULL;
    const void* items = NULL;
    size_t size = 0;

    REFUSED(nw_arrays_size(NULL, 1, NULL, &size));
    REFUSED(nw_arrays_size(&nameless, 1, NULL, &size));
    REFUSED(nw_arrays_size(&good, 1, "\xff", &size));
    REFUSED(nw_arrays_write(&good, 1, NULL, NULL, &place));
    REFUSED(nw_arrays_find(NULL, "depth", &found.array, &items));
    REFUSED(nw_arrays_get(NULL, 0, &found, &items));
    CHECK(nw_arrays_count(NULL) == 0 && nw_arrays_meta(NULL).data == NULL);
    nw_arrays_free(NULL);

    OK(nw_channel("shm", &tx, &rx));
    OK(nw_arrays_size(&good, 1, NULL, &size));
    OK(nw_sender_loan(tx, size, &loan));
    REFUSED(nw_arrays_write(&good, 1, NULL, loan, NULL));
    CHECK(nw_arrays_write(&good, 1, "[1]", loan, &place) == NW_INVALID_DATA);
    OK(nw_arrays_write(&good, 1, NULL, loan, &place));
    CHECK(nw_arrays_read(nw_loan_data(loan), size - 1, &arrays) == NW_INVALID_DATA && !arrays);
    OK(nw_arrays_read(nw_loan_data(loan), size, &arrays));
    CHECK(nw_arrays_count(arrays) == 1 && nw_arrays_meta(arrays).data == NULL);
    OK(nw_arrays_get(arrays, 0, &found, &items));
    CHECK(strcmp(found.name, "depth") == 0 && found.array.shape[0] == 2 && items == place);
    REFUSED(nw_arrays_get(arrays, 1, &found, &items));
    REFUSED(nw_arrays_find(arrays, NULL, &found.array, &items));
    CHECK(nw_arrays_find(arrays, "rgb", &found.array, &items) == NW_NOT_FOUND && says("depth"));
    nw_arrays_free(arrays);
    nw_loan_free(loan);
    OK(nw_sender_close(tx));
    OK(nw_receiver_close(rx));
}

int main(void) {
    CHECK(!*nw_error_message() && nw_error_errno() == 0 && strchr(nw_version(), '.') != NULL);
    a_null_handle_is_an_error();
    a_bad_argument_is_an_error_and_costs_no_message();
    a_failure_has_a_code_a_message_and_an_errno();
    a_loan_that_finds_no_room_stays_with_the_caller();
    an_abort_comes_after_the_last_message_and_keeps_the_last_error();
    a_job_stays_until_it_is_done();
    a_bad_or_short_buffer_costs_no_message();
    a_batch_with_a_bad_message_sends_nothing(NW_FOREVER);
    a_batch_with_a_bad_message_sends_nothing(0);
    descriptors_that_find_no_room_stay_with_the_caller();
    a_wait_set_refuses_bad_sources_and_costs_no_message();
    bad_parts_send_nothing_and_a_damaged_header_costs_only_its_message();
    named_arrays_refuse_bad_arguments_and_damaged_headers();
    return 0;
}
