// Nearwire's C API. cbindgen writes this file from ../src, so change it there.
//
// A call that can fail gives an nw_status, and nw_error_message then says why. A null pointer is
// NW_INVALID_ARGUMENT, except for no bytes and for the calls that close, abort or free. After a
// failure, the handles that a call would have given are null.
//
// One thread at a time may use a handle. Messages, loans and requests may outlive their end, and
// be freed in any order, on any thread.
//
// A timeout is in nanoseconds. NW_FOREVER waits without a limit, and 0 does not wait.

#ifndef NEARWIRE_H
#define NEARWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A timeout that never passes. So is every other negative one.
#define NW_FOREVER (-1)

// The most dimensions of an array, as in NumPy.
#define NW_MAX_DIMENSIONS 64

// The most descriptors that go with one message.
#define NW_MAX_FDS 253

// Stands for a count that cannot be read, because its process is another user's or in another
// container.
#define NW_UNKNOWN UINT64_MAX

// The most parts in one message.
#define NW_MAX_PARTS 65536

// No call has this number.
#define NW_NO_CALL 0

// How a call ended.
typedef enum {
  NW_OK = 0,
  // An argument is wrong: a null pointer, a string that is not UTF-8, or the like.
  NW_INVALID_ARGUMENT = 1,
  // The address has an unknown scheme or option, or a bad name or value.
  NW_INVALID_ADDRESS = 2,
  // The scheme cannot do this.
  NW_UNSUPPORTED = 3,
  // Nobody opened the name in time, or a message has no array of that name.
  NW_NOT_FOUND = 4,
  // The name has a live owner.
  NW_IN_USE = 5,
  // The name belongs to another user.
  NW_PERMISSION_DENIED = 6,
  // The other side closed cleanly.
  NW_CLOSED = 7,
  // The other side died or aborted. A receiver gets this after the last message that was sent.
  NW_PEER_LOST = 8,
  // The server answered with an error. nw_error_reason has its words.
  NW_REJECTED = 9,
  // The server dropped the request without answering it.
  NW_UNANSWERED = 10,
  // A call with a timeout of 0 found no room. Nothing was sent.
  NW_FULL = 11,
  // The timeout passed. Nothing was sent or received.
  NW_TIMED_OUT = 12,
  // The message is over a limit.
  NW_TOO_LARGE = 13,
  // The message cannot be encoded or decoded as asked.
  NW_INVALID_DATA = 14,
  // The handle belongs to the process that this one was forked from.
  NW_FORKED = 15,
  // The peer's control data, or a queue file, makes no sense.
  NW_CORRUPT = 16,
  // The peer has another ?schema or layout version, or a queue file another format.
  NW_INCOMPATIBLE = 17,
  // Memory or descriptors ran out. Nothing is lost, and the call can be repeated.
  NW_EXHAUSTED = 18,
  // Any other failure of a system call.
  NW_IO = 19,
  // A bug in Nearwire. Close the handle.
  NW_INTERNAL = 20,
  // The subscriber fell behind. nw_error_missed has the count, and the next receive goes on.
  NW_LAGGED = 21,
} nw_status;

// What the owner of a name is.
typedef enum {
  // A receiver or a listener.
  NW_KIND_CHANNEL = 0,
  NW_KIND_SERVER = 1,
  NW_KIND_PUBLISHER = 2,
  NW_KIND_SUBSCRIBER = 3,
} nw_name_kind;

// The named arrays and the metadata of a message. Once that is freed, this can only be freed too.
typedef struct nw_arrays nw_arrays;

// Calls a server.
typedef struct nw_client nw_client;

// The owner of a name that others connect to.
typedef struct nw_listener nw_listener;

// A message being written in place. Freed instead of sent, it sends nothing.
typedef struct nw_loan nw_loan;

// A received message. A large one from shm:// is the shared memory itself, and read-only.
typedef struct nw_message nw_message;

// The names that were live at one moment.
typedef struct nw_name_list nw_name_list;

// Says where the parts of a message lie. Once that message is freed, it can only be freed too.
typedef struct nw_parts nw_parts;

// Sends each message to every subscriber of a topic.
typedef struct nw_publisher nw_publisher;

// Gives the bytes of one message after another.
typedef struct nw_reader nw_reader;

// The receiving end of a channel.
typedef struct nw_receiver nw_receiver;

// A receiver on its way across a fork. One process opens it, and the other frees it.
typedef struct nw_receiver_token nw_receiver_token;

// A call that waits for its answer.
typedef struct nw_request nw_request;

// The sending end of a channel.
typedef struct nw_sender nw_sender;

// A sender on its way across a fork. One process opens it, and the other frees it.
typedef struct nw_sender_token nw_sender_token;

// Answers the calls of any number of clients.
typedef struct nw_server nw_server;

// Receives from every publisher of a topic.
typedef struct nw_subscriber nw_subscriber;

// Waits for the first of several sources to be ready, and serves busy ones in turn. It owns none
// of them, so they can differ from one wait to the next.
typedef struct nw_wait_set nw_wait_set;

// Buffers bytes for a sender.
typedef struct nw_writer nw_writer;

// The parts of an address. Later versions may add fields at the end.
typedef struct {
  // Such as "shm".
  const char *scheme;
  // What stands between "://" and "?".
  const char *name;
  // The name, percent-decoded, for the schemes whose names are paths. Empty if it holds a NUL.
  const char *path;
  // The address without its credentials, for a log.
  const char *redacted;
  // How many senders a receiver waits for before it is NW_CLOSED, or 0 without ?senders.
  size_t expected_senders;
  // The longest message that the address allows, in bytes. The kernel may allow less.
  size_t message_limit;
  // The name that ?schema gives to what the messages hold, or null.
  const char *schema;
} nw_address;

// The type and the shape of an array. Its items lie in C order.
typedef struct {
  // NumPy's name for the items, such as "<f4" or "|u1", or JSON for records.
  const char *dtype;
  // The bytes in one item.
  size_t item_size;
  // The number of dimensions. Only that many lengths of `shape` are read.
  size_t ndim;
  size_t shape[NW_MAX_DIMENSIONS];
} nw_array;

// The name, the type and the shape of one of a message's arrays.
typedef struct {
  // UTF-8 of up to 1,024 bytes. No two arrays of a message have the same.
  const char *name;
  nw_array array;
} nw_named_array;

// Some bytes, such as one message of a batch or one part of a message.
typedef struct {
  const void *data;
  size_t size;
} nw_bytes;

// What a scheme can do with its default options. Later versions may add fields at the end.
typedef struct {
  // How the scheme is written in an address.
  const char *name;
  // The `option_count` options that its addresses take, besides wait and max_message.
  const char *const *options;
  size_t option_count;
  // The longest message in bytes, with the kernel's usual settings. nw_sender_max_message gives
  // the real limit.
  size_t max_message;
  // Whether nw_receiver_open works.
  bool named;
  // Whether nw_listen and nw_connect work.
  bool duplex;
  // Whether each sender's messages all arrive, in order, and a full channel holds it back.
  bool reliable;
  // Whether messages carry a tag.
  bool tags;
  // Whether a higher tag overtakes a lower one.
  bool priorities;
  // Whether several senders can use one name at once.
  bool many_senders;
  // Whether several receivers can share one name. Each message goes to one of them.
  bool many_receivers;
  // Whether the kernel object can be waited on with poll.
  bool pollable;
  // Whether descriptors can travel with a message.
  bool descriptors;
  // Whether queued messages can outlive both ends.
  bool persistent;
  // Whether file permissions decide who may use a name.
  bool permissions;
  // Whether it reaches other machines.
  bool network;
  // Whether a receiver learns that its senders have gone.
  bool tells_close;
  // Whether a peer's death always differs from its close.
  bool tells_death;
} nw_capabilities;

// Where a message or a request came from. What its scheme cannot know is 0 or null.
typedef struct {
  // Tells the sender from the receiver's others, past and future. On a scheme without
  // connections it is 0, unless the sender has ?stamp.
  uint64_t sender;
  // How many messages the sender had sent before this one. It means nothing if `sender` is 0.
  uint64_t sequence;
  // When it was sent, in nanoseconds since 1970 by the sender's clock, if that has ?stamp.
  uint64_t time_ns;
  // On nats://, the subject that it was sent to. It has no NUL after it, and lasts as long as
  // the message.
  nw_bytes subject;
  // The process that opened the sender, where the kernel vouches for that.
  int pid;
  // False if it may have come from the network or from another user, unless the receiver's
  // address has ?trust.
  bool is_trusted;
} nw_origin;

// One owner of a name, or one participant of a topic. Each count may be NW_UNKNOWN. Later versions
// may add fields at the end.
typedef struct {
  // What follows "shm://".
  const char *name;
  nw_name_kind kind;
  // Its process, or 0 if that is not known.
  int pid;
  // Tells it from every other, and from an earlier owner of the name.
  uint64_t id;
  // Its senders, clients, subscribers or publishers.
  uint64_t peers;
  // The messages that it has received or published.
  uint64_t messages;
  // The messages that wait for it. For a publisher, those of the subscriber furthest behind.
  uint64_t backlog;
  // The messages that it has missed. For a publisher, those of its present subscribers.
  uint64_t drops;
} nw_name;

// An end or a descriptor to wait for. Make it with one of the calls that end in _waitable, and
// leave its fields alone. It needs no freeing, and must not be used after its end is closed.
typedef struct {
  int kind;
  int fd;
  void *end;
} nw_waitable;

// The first fields of every nw_message. nearwire.hpp reads them in place, which saves it three
// calls into the library for each message.
typedef struct {
  const void *data;
  size_t size;
  // Unless it is null, storing 0 there with release ordering is the same as nw_message_free.
  uint8_t *lent;
} nw_message_head;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "1.2.3".
const char *nw_version(void);

// Checks an address, and gives its parts. It opens nothing. Free the result with nw_address_free.
nw_status nw_address_parse(const char *address, nw_address **out);

// Frees what nw_address_parse gave, with its strings.
void nw_address_free(nw_address *address);

// The size of the loan for an array: its header and its items.
nw_status nw_array_size(const nw_array *array, size_t *out);

// Writes an array's header to a loan of nw_array_size bytes, and gives the place of its items.
nw_status nw_array_write(const nw_array *array, nw_loan *loan, void **items);

// Reads the array in the bytes of a message or a request. Its dtype and items point into those.
nw_status nw_array_read(const void *data, size_t size, nw_array *array, const void **items);

// The size of the loan for `count` named arrays and their metadata. `meta` is JSON of up to 16 MiB,
// or null for none.
nw_status nw_arrays_size(const nw_named_array *arrays, size_t count, const char *meta, size_t *out);

// Writes all but the arrays' items to a loan of nw_arrays_size bytes. `items` must have room for
// `count` pointers, and gets the place of each array's items.
nw_status nw_arrays_write(const nw_named_array *arrays,
                          size_t count,
                          const char *meta,
                          nw_loan *loan,
                          void **items);

// Finds the named arrays in the bytes of a message or a request. All that the result gives points
// into those. Bytes that were not sent as named arrays, or that have a damaged header, are
// NW_INVALID_DATA. Free the result with nw_arrays_free.
nw_status nw_arrays_read(const void *data, size_t size, nw_arrays **out);

// Gives the array that has a name, and its items. If none has, that is NW_NOT_FOUND.
nw_status nw_arrays_find(const nw_arrays *arrays,
                         const char *name,
                         nw_array *array,
                         const void **items);

// How many arrays there are. 0 for a null handle.
size_t nw_arrays_count(const nw_arrays *arrays);

// Gives an array with its name, and its items. `index` counts from 0, in the sender's order.
nw_status nw_arrays_get(const nw_arrays *arrays,
                        size_t index,
                        nw_named_array *array,
                        const void **items);

// The metadata as the sender's JSON text, with no NUL after it. Its data is null if there is none,
// and for a null handle.
nw_bytes nw_arrays_meta(const nw_arrays *arrays);

// Frees what nw_arrays_read gave. The names, the items and the metadata stay with their message.
void nw_arrays_free(nw_arrays *arrays);

// The name of a scheme that has channels, counting from 0. Null past the last.
const char *nw_scheme_name(size_t index);

// Checks an address, or a bare scheme such as "mq", and tells what its scheme can do. It opens
// nothing. Free the result with nw_capabilities_free.
nw_status nw_capabilities_of(const char *address, nw_capabilities **out);

// Frees what nw_capabilities_of gave, with its strings.
void nw_capabilities_free(nw_capabilities *capabilities);

// Opens a name that a receiver owns, or will own within 5 seconds (?connect_timeout).
nw_status nw_sender_open(const char *address, nw_sender **out);

// Queues a message, and waits while the channel is full. The tag is 0 if there is none.
nw_status nw_sender_send(nw_sender *sender,
                         const void *data,
                         size_t size,
                         uint8_t tag,
                         int64_t timeout_ns);

// Queues a message with copies of up to NW_MAX_FDS open descriptors, for nw_message_take_fds. It
// waits without a limit while the channel is full.
nw_status nw_sender_send_with_fds(nw_sender *sender,
                                  const void *data,
                                  size_t size,
                                  const int *fds,
                                  size_t count);

// Like nw_sender_send_with_fds, with a tag and a timeout.
nw_status nw_sender_send_with_fds_timeout(nw_sender *sender,
                                          const void *data,
                                          size_t size,
                                          const int *fds,
                                          size_t count,
                                          uint8_t tag,
                                          int64_t timeout_ns);

// Queues several messages in order. If one is too large or null, none is sent.
//
// With NW_FOREVER they go with as few system calls as the scheme allows. After a failure `*sent` is
// then 0, although some may have gone. With a timeout they go one by one, and `*sent` says exactly
// how many went. `sent` may be null.
nw_status nw_sender_send_batch(nw_sender *sender,
                               const nw_bytes *messages,
                               size_t count,
                               int64_t timeout_ns,
                               size_t *sent);

// Queues one message of up to NW_MAX_PARTS parts, for nw_parts_read. On shm:// each byte is copied
// once, straight into shared memory.
nw_status nw_sender_send_parts(nw_sender *sender,
                               const nw_bytes *parts,
                               size_t count,
                               uint8_t tag,
                               int64_t timeout_ns);

// Lends `size` bytes to fill in place. It never waits.
nw_status nw_sender_loan(nw_sender *sender, size_t size, nw_loan **out);

// Queues a loan, and makes `*loan` null. After a failure the caller still has it.
nw_status nw_sender_send_loan(nw_sender *sender, nw_loan **loan, uint8_t tag, int64_t timeout_ns);

// On a byte stream or with ?chunk, finishes the message that a timed send queued only in part.
nw_status nw_sender_flush(nw_sender *sender, int64_t timeout_ns);

// Waits until the receiver has taken every message.
nw_status nw_sender_drain(nw_sender *sender, int64_t timeout_ns);

// The longest message that a sender can send. 0 for a null handle.
size_t nw_sender_max_message(const nw_sender *sender);

// The sender's address, until it is closed. Null for a null handle.
const char *nw_sender_address(const nw_sender *sender);

// Closes cleanly, without waiting for the receiver to take the messages. It fails if one is known
// to be lost and no earlier call said so. Either way the handle is freed.
nw_status nw_sender_close(nw_sender *sender);

// Frees a sender that has failed. The receiver gets all that was sent, and then NW_PEER_LOST.
void nw_sender_abort(nw_sender *sender);

// Becomes the owner of a name, which any number of senders may open.
nw_status nw_receiver_open(const char *address, nw_receiver **out);

// Waits for the next message. NW_PEER_LOST comes after the last message of a sender that died, and
// NW_CLOSED when no sender is left.
nw_status nw_receiver_recv(nw_receiver *receiver, int64_t timeout_ns, nw_message **out);

// Like nw_receiver_recv, but copies the message to the start of `buffer`, which has `size` bytes,
// and gives its length. Its tag is not shown, and descriptors that came with it are closed. A
// message that does not fit is NW_TOO_LARGE, and stays for the next receive.
//
// On shm:// this is the quickest way to a copy of a large message, because it starts while the
// sender is still writing. So it may also overwrite the rest of `buffer`, even if it fails.
//
// A job from file:// is done at the next receive, wait or close. After nw_receiver_abort it stays.
nw_status nw_receiver_recv_into(nw_receiver *receiver,
                                void *buffer,
                                size_t size,
                                int64_t timeout_ns,
                                size_t *out);

// Whether a receive with a timeout of 0 is worth trying, for a loop that polls. It makes no system
// call, and only on shm:// can it say no. For a null handle it says yes, so that the receive
// reports the mistake.
bool nw_receiver_may_be_ready(nw_receiver *receiver);

// How many senders were connected during the last call. It is 0 on a scheme without connections,
// and for a null handle.
size_t nw_receiver_senders(const nw_receiver *receiver);

// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
// NW_TIMED_OUT, and again when that may have changed. The receiver closes it.
nw_status nw_receiver_descriptor(nw_receiver *receiver, int *out);

// The receiver's address, until it is closed. For port 0, it has the real port. Null for a null
// handle.
const char *nw_receiver_address(const nw_receiver *receiver);

// Closes a receiver. It fails if that loses messages whose sender cannot be told. Either way the
// handle is freed.
nw_status nw_receiver_close(nw_receiver *receiver);

// Frees a receiver whose work has failed. A job from file:// that its last nw_receiver_recv_into
// copied stays in the queue. Otherwise it is a close that reports nothing.
void nw_receiver_abort(nw_receiver *receiver);

// Becomes the owner of a name that others connect to, on shm, unix, seqpacket or tcp.
nw_status nw_listen(const char *address, nw_listener **out);

// Waits for the next connection.
nw_status nw_listener_accept(nw_listener *listener,
                             int64_t timeout_ns,
                             nw_sender **sender,
                             nw_receiver **receiver);

// A descriptor for an event loop. It is readable until an accept with a timeout of 0 gives
// NW_TIMED_OUT, and again when that may have changed. The listener closes it.
nw_status nw_listener_descriptor(nw_listener *listener, int *out);

// The listener's address, until it is closed. For port 0, it has the real port. Null for a null
// handle.
const char *nw_listener_address(const nw_listener *listener);

// Frees the name. Accepted ends live on. It fails if that loses messages from a peer that was never
// accepted and cannot be told. Either way the handle is freed.
nw_status nw_listener_close(nw_listener *listener);

// Connects both ways to a name on which someone listens, or will within 5 seconds
// (?connect_timeout).
nw_status nw_connect(const char *address, nw_sender **sender, nw_receiver **receiver);

// The bytes to fill, until the loan is sent or freed. On shm:// they are aligned to 64 bytes, and
// hold what an earlier message left there. Null for a null handle.
void *nw_loan_data(nw_loan *loan);

// How many bytes a loan has. 0 for a null handle.
size_t nw_loan_size(const nw_loan *loan);

// Shortens a loan to `size` bytes, if it is longer.
nw_status nw_loan_truncate(nw_loan *loan, size_t size);

// Frees a loan without sending it.
void nw_loan_free(nw_loan *loan);

// The bytes of a message, until it is freed. Null for a null handle.
const void *nw_message_data(const nw_message *message);

// How many bytes a message has. 0 for a null handle.
size_t nw_message_size(const nw_message *message);

// The tag that a message was sent with, or 0.
uint8_t nw_message_tag(const nw_message *message);

// How many of the same publisher's messages the subscriber lost just before this one.
uint64_t nw_message_missed(const nw_message *message);

// Says where a message came from.
nw_status nw_message_origin(const nw_message *message, nw_origin *out);

// Takes the descriptors that came with a message, for the caller to close. `fds` must have room for
// NW_MAX_FDS. Descriptors that nobody takes are closed with the message.
nw_status nw_message_take_fds(nw_message *message, int *fds, size_t *count);

// Says that a job from file:// is done, so that it leaves its queue now. The message must still be
// freed. Only the first ack or nack counts, and on other schemes neither does anything.
nw_status nw_message_ack(const nw_message *message);

// Says that a job from file:// has failed, so that it stays and is delivered again.
nw_status nw_message_nack(const nw_message *message);

// How often a job from file:// has been delivered, counting this time. It is 1 on other schemes,
// and 0 for a null handle.
uint32_t nw_message_deliveries(const nw_message *message);

// Whether a message is a job from file:// that has had neither an ack nor a nack.
bool nw_message_awaits_ack(const nw_message *message);

// Frees a message. A job from file:// then counts as done, unless it has had nw_message_nack.
void nw_message_free(nw_message *message);

// Lists the live names on shm://, sorted. Looking disturbs nobody, and works on stopped processes.
nw_status nw_names(nw_name_list **out);

// How many names a list has. 0 for a null handle.
size_t nw_name_list_size(const nw_name_list *list);

// One name of a list, until the list is freed. Null past the end, and for a null handle.
const nw_name *nw_name_list_get(const nw_name_list *list, size_t index);

// Frees a list and its names.
void nw_name_list_free(nw_name_list *list);

// Finds the parts in the bytes of a message or a request, and copies none. Bytes that were not sent
// as parts, or whose header is damaged, are NW_INVALID_DATA. Free the result with nw_parts_free.
nw_status nw_parts_read(const void *data, size_t size, nw_parts **out);

// How many parts there are. 0 for a null handle.
size_t nw_parts_count(const nw_parts *parts);

// A part, which is aligned to 64 bytes and lasts as long as its message. Its data is null past the
// last part, and for a null handle.
nw_bytes nw_parts_get(const nw_parts *parts, size_t index);

// Frees what nw_parts_read gave. The parts themselves stay with their message.
void nw_parts_free(nw_parts *parts);

// Becomes the owner of a name on shm://. With the address of a broker, such as
// "tcp://host:port?queue=name", or of NATS, it is one worker among any number.
nw_status nw_server_open(const char *address, nw_server **out);

// Waits for the next request.
nw_status nw_server_recv(nw_server *server, int64_t timeout_ns, nw_request **out);

// How many clients were connected during the last call. It is 0 through a broker or NATS, and for
// a null handle.
size_t nw_server_clients(const nw_server *server);

// The server's address, until it is closed. Null for a null handle.
const char *nw_server_address(const nw_server *server);

// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
// NW_TIMED_OUT, and again when that may have changed. The server closes it.
nw_status nw_server_descriptor(nw_server *server, int *out);

// Frees the server. It fails if a broker or NATS did not take an answer.
nw_status nw_server_close(nw_server *server);

// The bytes of a request, until it is freed. Null for a null handle.
const void *nw_request_data(const nw_request *request);

// How many bytes a request has. 0 for a null handle.
size_t nw_request_size(const nw_request *request);

// Says where a request came from.
nw_status nw_request_origin(const nw_request *request, nw_origin *out);

// Answers the call, once. If this fails, the call fails too.
nw_status nw_request_reply(const nw_request *request, const void *data, size_t size);

// Answers the call with one message of up to NW_MAX_PARTS parts, for nw_parts_read.
nw_status nw_request_reply_parts(const nw_request *request, const nw_bytes *parts, size_t count);

// Fails the call with NW_REJECTED and the first 4 KiB of `reason`.
nw_status nw_request_reject(const nw_request *request, const char *reason);

// Lends `size` bytes for the reply.
nw_status nw_request_loan(const nw_request *request, size_t size, nw_loan **out);

// Answers the call with a loan, and makes `*loan` null, also if the answer fails.
nw_status nw_request_reply_loan(const nw_request *request, nw_loan **loan);

// Fails the call with NW_UNANSWERED now, unless it has been answered. The request's bytes stay
// readable, and it must still be freed.
nw_status nw_request_dismiss(const nw_request *request);

// Frees a request. A call that has not been answered fails with NW_UNANSWERED.
void nw_request_free(nw_request *request);

// Connects to a server, a broker or NATS, which may take 5 seconds to come (?connect_timeout).
nw_status nw_client_open(const char *address, nw_client **out);

// Sends a request, and waits for its reply. After a timeout the server may still act on it.
nw_status nw_client_call(nw_client *client,
                         const void *data,
                         size_t size,
                         int64_t timeout_ns,
                         nw_message **out);

// Like nw_client_call, with a request of up to NW_MAX_PARTS parts, for nw_parts_read.
nw_status nw_client_call_parts(nw_client *client,
                               const nw_bytes *parts,
                               size_t count,
                               int64_t timeout_ns,
                               nw_message **out);

// Lends `size` bytes for a request. Without a server, it waits for one as a call does.
nw_status nw_client_loan(nw_client *client, size_t size, int64_t timeout_ns, nw_loan **out);

// Like nw_client_call, with a loan. `*loan` is null once the request has gone.
nw_status nw_client_call_loan(nw_client *client,
                              nw_loan **loan,
                              int64_t timeout_ns,
                              nw_message **out);

// Sends a request without waiting for its reply, and gives the number of the call.
nw_status nw_client_start(nw_client *client,
                          const void *data,
                          size_t size,
                          int64_t timeout_ns,
                          uint64_t *out);

// Like nw_client_start, with a loan. It makes `*loan` null, unless it fails.
nw_status nw_client_start_loan(nw_client *client,
                               nw_loan **loan,
                               int64_t timeout_ns,
                               uint64_t *out);

// Waits for the reply to a call, which ends it. After a timeout it stays open.
nw_status nw_client_wait(nw_client *client, uint64_t call, int64_t timeout_ns, nw_message **out);

// Waits until any call is answered or fails, and gives its number for nw_client_wait. It gives
// NW_NO_CALL at once if no call is open.
nw_status nw_client_wait_any(nw_client *client, int64_t timeout_ns, uint64_t *out);

// Gives a call that has been answered or has failed, or else NW_NO_CALL. It never waits.
nw_status nw_client_try_wait_any(nw_client *client, uint64_t *out);

// Ends a call and discards its reply. The server is not told.
nw_status nw_client_cancel(nw_client *client, uint64_t call);

// A descriptor that is readable until nw_client_try_wait_any gives NW_NO_CALL, and again when that
// may have changed. The client closes it.
nw_status nw_client_descriptor(nw_client *client, int *out);

// The client's address, until it is closed. Null for a null handle.
const char *nw_client_address(const nw_client *client);

// Ends the open calls, discards their replies, and frees the handle.
void nw_client_close(nw_client *client);

// Why this thread's last failed call failed: the address, the call, the cause and the way out.
// It is never null, and lasts until the thread's next failure.
const char *nw_error_message(void);

// After NW_REJECTED, the server's own words, and otherwise "". It lasts as nw_error_message does.
const char *nw_error_reason(void);

// After NW_LAGGED, how many messages were lost, and otherwise 0.
uint64_t nw_error_missed(void);

// The errno of this thread's last failure: that of the system call, or else the nearest.
int nw_error_errno(void);

// Makes a writer of a sender on any scheme but udp. The sender's handle is used up, even if the
// call fails.
//
// `relative` is 0, or the id of the parent or child of this process that reads the stream. If that
// process ends, a wait fails with NW_PEER_LOST on every scheme. Both sides must name the other, or
// neither.
nw_status nw_writer_open(nw_sender *sender, int relative, nw_writer **out);

// Takes some of the bytes, at least one, and says how many. It sends them when it has a message's
// worth. After a failure it has taken none.
nw_status nw_writer_write(nw_writer *writer,
                          const void *data,
                          size_t size,
                          int64_t timeout_ns,
                          size_t *taken);

// Sends what is buffered.
nw_status nw_writer_flush(nw_writer *writer, int64_t timeout_ns);

// Sends what is buffered, and ends the stream. After a timeout it can be repeated.
nw_status nw_writer_end(nw_writer *writer, int64_t timeout_ns);

// Frees a writer. If nw_writer_end has succeeded, it closes the sender as nw_sender_close does.
// Otherwise it aborts the stream: the reader gets what was flushed, and then NW_PEER_LOST.
nw_status nw_writer_close(nw_writer *writer);

// Makes a reader of a receiver, whose handle is used up even if the call fails. `relative` is 0, or
// the id of the parent or child that writes the stream, as for nw_writer_open.
nw_status nw_reader_open(nw_receiver *receiver, int relative, nw_reader **out);

// Waits for the next bytes, which last until the next call. At the end of the stream `*size` is 0.
nw_status nw_reader_next(nw_reader *reader, int64_t timeout_ns, const void **data, size_t *size);

// Gives the receiver back, for the next stream. The reader's handle is used up, even if the call
// fails.
nw_status nw_reader_into_receiver(nw_reader *reader, nw_receiver **out);

// Frees a reader, and closes its receiver.
void nw_reader_close(nw_reader *reader);

// Joins a topic on shm:// or nats://, with or without subscribers.
nw_status nw_publisher_open(const char *address, nw_publisher **out);

// Publishes a message to all or to none. It waits only for subscribers with ?overflow=block.
nw_status nw_publisher_send(nw_publisher *publisher,
                            const void *data,
                            size_t size,
                            uint8_t tag,
                            int64_t timeout_ns);

// Publishes several messages in order. If one is over ?max_message or null, none is published.
// `timeout_ns` and `sent` are as for nw_sender_send_batch.
nw_status nw_publisher_send_batch(nw_publisher *publisher,
                                  const nw_bytes *messages,
                                  size_t count,
                                  int64_t timeout_ns,
                                  size_t *sent);

// Publishes one message of up to NW_MAX_PARTS parts, for nw_parts_read.
nw_status nw_publisher_send_parts(nw_publisher *publisher,
                                  const nw_bytes *parts,
                                  size_t count,
                                  uint8_t tag,
                                  int64_t timeout_ns);

// Lends `size` bytes to fill in place. It never waits.
nw_status nw_publisher_loan(nw_publisher *publisher, size_t size, nw_loan **out);

// Publishes a loan, and makes `*loan` null. After a failure the caller still has it.
nw_status nw_publisher_send_loan(nw_publisher *publisher,
                                 nw_loan **loan,
                                 uint8_t tag,
                                 int64_t timeout_ns);

// On nats://, waits until a server has all that was sent.
nw_status nw_publisher_flush(nw_publisher *publisher, int64_t timeout_ns);

// How many subscribers there are now. On nats:// it asks them, which takes 200 ms.
nw_status nw_publisher_subscribers(nw_publisher *publisher, size_t *out);

// Waits until there are at least `count` subscribers.
nw_status nw_publisher_wait_for_subscribers(nw_publisher *publisher,
                                            size_t count,
                                            int64_t timeout_ns);

// The publisher's address, until it is closed. Null for a null handle.
const char *nw_publisher_address(const nw_publisher *publisher);

// Closes cleanly. On nats:// it fails unless a server has confirmed all that was sent. Either way
// the handle is freed.
nw_status nw_publisher_close(nw_publisher *publisher);

// Frees a publisher that has failed. Subscribers get all that was sent, and then NW_PEER_LOST.
void nw_publisher_abort(nw_publisher *publisher);

// Joins a topic, and gets all that is published after this returns.
nw_status nw_subscriber_open(const char *address, nw_subscriber **out);

// Waits for the next message. NW_PEER_LOST comes after the last message of a publisher that died,
// and NW_CLOSED when no publisher is left. NW_LAGGED comes once before the message that follows a
// gap, unless either end chose ?depth or ?overflow=drop.
nw_status nw_subscriber_recv(nw_subscriber *subscriber, int64_t timeout_ns, nw_message **out);

// How many messages were lost before the last receive, from all publishers. 0 for a null handle.
uint64_t nw_subscriber_missed(const nw_subscriber *subscriber);

// How many publishers were connected during the last call. 0 on nats://, and for a null handle.
size_t nw_subscriber_publishers(const nw_subscriber *subscriber);

// The subscriber's address, until it is closed. Null for a null handle.
const char *nw_subscriber_address(const nw_subscriber *subscriber);

// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
// NW_TIMED_OUT, and again when that may have changed. The subscriber closes it.
nw_status nw_subscriber_descriptor(nw_subscriber *subscriber, int *out);

// Leaves the topic, and frees the handle.
void nw_subscriber_close(nw_subscriber *subscriber);

// Makes both ends of a one-way channel, on a scheme such as "shm" or "pipe?wait=spin".
nw_status nw_channel(const char *scheme, nw_sender **sender, nw_receiver **receiver);

// Starts a program with a two-way connection to it, for which it calls nw_parent. `argv` is as for
// execvp, and ends with a null. The caller waits for `*pid`.
nw_status nw_spawn(const char *const *argv,
                   const char *scheme,
                   int *pid,
                   nw_sender **sender,
                   nw_receiver **receiver);

// In a program that a spawn started, gives the connection to its parent. It works once.
nw_status nw_parent(nw_sender **sender, nw_receiver **receiver);

// Turns a sender that has no loans into a token that can cross a fork. The sender's handle is used
// up, even if the call fails.
nw_status nw_sender_into_token(nw_sender *sender, nw_sender_token **out);

// Makes the end this process's own, which only one process can do. The token is used up, even if
// the call fails.
nw_status nw_sender_token_open(nw_sender_token *token, nw_sender **out);

// Frees a token in the process that does not open it.
void nw_sender_token_free(nw_sender_token *token);

// Turns a receiver into a token that can cross a fork. It must own no name, and none of its large
// messages may be in use. The receiver's handle is used up, even if the call fails.
nw_status nw_receiver_into_token(nw_receiver *receiver, nw_receiver_token **out);

// Makes the end this process's own, which only one process can do. The token is used up, even if
// the call fails.
nw_status nw_receiver_token_open(nw_receiver_token *token, nw_receiver **out);

// Frees a token in the process that does not open it.
void nw_receiver_token_free(nw_receiver_token *token);

// Any open descriptor. It is ready when poll finds it readable, hung up or failed.
nw_waitable nw_fd_waitable(int fd);

// A receiver is ready when nw_receiver_recv returns at once, with a message or an error.
nw_waitable nw_receiver_waitable(nw_receiver *receiver);

// A subscriber is ready when nw_subscriber_recv returns at once, with a message or an error.
nw_waitable nw_subscriber_waitable(nw_subscriber *subscriber);

// A server is ready when nw_server_recv returns at once, with a request or an error.
nw_waitable nw_server_waitable(nw_server *server);

// A client is ready when nw_client_try_wait_any gives a call or an error.
nw_waitable nw_client_waitable(nw_client *client);

// A listener is ready when nw_listener_accept returns at once, with a connection or an error.
nw_waitable nw_listener_waitable(nw_listener *listener);

// Makes a wait set. It holds no descriptor, so a forked child can go on using its copy.
nw_status nw_wait_set_new(nw_wait_set **out);

// Waits until one of `sources` is ready, and gives its index.
//
// A null handle, a descriptor that is not open, or an end that is there twice is
// NW_INVALID_ARGUMENT. Waiting for no source without a limit is NW_INVALID_DATA. An end that was
// inherited through a fork is ready, and its next call gives NW_FORKED.
nw_status nw_wait_set_wait(nw_wait_set *set,
                           const nw_waitable *sources,
                           size_t count,
                           int64_t timeout_ns,
                           size_t *out);

// Frees a wait set, and none of the sources that it waited for.
void nw_wait_set_free(nw_wait_set *set);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NEARWIRE_H */
