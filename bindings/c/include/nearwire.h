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

#include <stddef.h>
#include <stdint.h>

// A timeout that never passes. So is every other negative one.
#define NW_FOREVER (-1)

// The most dimensions of an array, as in NumPy.
#define NW_MAX_DIMENSIONS 64

// The most descriptors that go with one message.
#define NW_MAX_FDS 253

// No call has this number.
#define NW_NO_CALL 0

// How a call ended.
typedef enum {
  NW_OK = 0,
  // A pointer is null, or a string is not UTF-8.
  NW_INVALID_ARGUMENT = 1,
  // The address has an unknown scheme or option, or a bad name or value.
  NW_INVALID_ADDRESS = 2,
  // The scheme cannot do this.
  NW_UNSUPPORTED = 3,
  // Nobody opened the name in time.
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
  // The peer has another layout version, or a queue file another format.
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

// Calls a server.
typedef struct nw_client nw_client;

// The owner of a name that others connect to.
typedef struct nw_listener nw_listener;

// A message being written in place. Freed instead of sent, it sends nothing.
typedef struct nw_loan nw_loan;

// A received message. A large one from shm:// is the shared memory itself, and read-only.
typedef struct nw_message nw_message;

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

// Buffers bytes for a sender.
typedef struct nw_writer nw_writer;

// The type and the shape of an array. Its items lie in C order.
typedef struct {
  // NumPy's name for the items, such as "<f4" or "|u1", or JSON for records.
  const char *dtype;
  // The bytes in one item.
  size_t item_size;
  // How many lengths of `shape` count.
  size_t ndim;
  size_t shape[NW_MAX_DIMENSIONS];
} nw_array;

// What an nw_message points to first. It saves nearwire.hpp three calls for each message.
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

// The size of the loan for an array: its header and its items.
nw_status nw_array_size(const nw_array *array, size_t *out);

// Writes an array's header to a loan of nw_array_size bytes, and gives the place of its items.
nw_status nw_array_write(const nw_array *array, nw_loan *loan, void **items);

// Reads the array in the bytes of a message or a request. Its dtype and items point into those.
nw_status nw_array_read(const void *data, size_t size, nw_array *array, const void **items);

// Opens a name that a receiver owns, or will own within 5 seconds (?connect_timeout).
nw_status nw_sender_open(const char *address, nw_sender **out);

// Queues a message, and waits while the channel is full. The tag is 0 if there is none.
nw_status nw_sender_send(nw_sender *sender,
                         const void *data,
                         size_t size,
                         uint8_t tag,
                         int64_t timeout_ns);

// Queues a message with copies of up to NW_MAX_FDS open descriptors.
nw_status nw_sender_send_with_fds(nw_sender *sender,
                                  const void *data,
                                  size_t size,
                                  const int *fds,
                                  size_t count);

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

// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
// NW_TIMED_OUT, and again when that may have changed. The receiver closes it.
nw_status nw_receiver_descriptor(nw_receiver *receiver, int *out);

// The receiver's address. For port 0, it has the real port. Null for a null handle.
const char *nw_receiver_address(const nw_receiver *receiver);

// It fails if that loses messages whose sender cannot be told. Either way the handle is freed.
nw_status nw_receiver_close(nw_receiver *receiver);

// Becomes the owner of a name that others connect to, on shm, unix, seqpacket or tcp.
nw_status nw_listen(const char *address, nw_listener **out);

// Waits for the next connection.
nw_status nw_listener_accept(nw_listener *listener,
                             int64_t timeout_ns,
                             nw_sender **sender,
                             nw_receiver **receiver);

// As nw_receiver_descriptor.
nw_status nw_listener_descriptor(nw_listener *listener, int *out);

// As nw_receiver_address.
const char *nw_listener_address(const nw_listener *listener);

// Frees the name. Accepted ends live on. It fails as nw_receiver_close does.
nw_status nw_listener_close(nw_listener *listener);

// Connects both ways to a name on which someone listens, or will within 5 seconds.
nw_status nw_connect(const char *address, nw_sender **sender, nw_receiver **receiver);

// The bytes of a message, until it is freed. Null for a null handle.
const void *nw_message_data(const nw_message *message);

// 0 for a null handle.
size_t nw_message_size(const nw_message *message);

// The tag that a message was sent with, or 0.
uint8_t nw_message_tag(const nw_message *message);

// How many of the same publisher's messages the subscriber lost just before this one.
uint64_t nw_message_missed(const nw_message *message);

// Takes the descriptors that came with a message. `fds` must have room for NW_MAX_FDS.
nw_status nw_message_take_fds(nw_message *message, int *fds, size_t *count);

// Says that a job from file:// is done, so that it leaves its queue now. The message must still be
// freed. Only the first ack or nack counts, and on other schemes neither does anything.
nw_status nw_message_ack(const nw_message *message);

// Says that a job from file:// has failed, so that it stays and is delivered again.
nw_status nw_message_nack(const nw_message *message);

// How often a job from file:// has been delivered, counting this time. It is 1 on other schemes,
// and 0 for a null handle.
uint32_t nw_message_deliveries(const nw_message *message);

// A job from file:// is done now, unless it has had nw_message_nack.
void nw_message_free(nw_message *message);

// The bytes to fill, until the loan is sent or freed. On shm:// they are aligned to 64 bytes, and
// hold what an earlier message left there. Null for a null handle.
void *nw_loan_data(nw_loan *loan);

// 0 for a null handle.
size_t nw_loan_size(const nw_loan *loan);

// Shortens a loan to `size` bytes, if it is longer.
nw_status nw_loan_truncate(nw_loan *loan, size_t size);

void nw_loan_free(nw_loan *loan);

// Becomes the owner of a name on shm://. With the address of a broker, such as
// "tcp://host:port?queue=name", or of NATS, it is one worker among any number.
nw_status nw_server_open(const char *address, nw_server **out);

// Waits for the next request.
nw_status nw_server_recv(nw_server *server, int64_t timeout_ns, nw_request **out);

// As nw_receiver_descriptor.
nw_status nw_server_descriptor(nw_server *server, int *out);

// Frees the server. It fails if a broker or NATS did not take an answer.
nw_status nw_server_close(nw_server *server);

// The bytes of a request, until it is freed. Null for a null handle.
const void *nw_request_data(const nw_request *request);

// 0 for a null handle.
size_t nw_request_size(const nw_request *request);

// Answers the call, once. If this fails, the call fails too.
nw_status nw_request_reply(const nw_request *request, const void *data, size_t size);

// Fails the call with NW_REJECTED and the first 4 KiB of `reason`.
nw_status nw_request_reject(const nw_request *request, const char *reason);

// Lends `size` bytes for the reply.
nw_status nw_request_loan(const nw_request *request, size_t size, nw_loan **out);

// Answers the call with a loan, and makes `*loan` null, also if the answer fails.
nw_status nw_request_reply_loan(const nw_request *request, nw_loan **loan);

// A call that has not been answered fails with NW_UNANSWERED.
void nw_request_free(nw_request *request);

// Connects to a server, a broker or NATS, which may take 5 seconds to come (?connect_timeout).
nw_status nw_client_open(const char *address, nw_client **out);

// Sends a request, and waits for its reply. After a timeout the server may still act on it.
nw_status nw_client_call(nw_client *client,
                         const void *data,
                         size_t size,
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

// Like nw_client_start, with a loan, as in nw_sender_send_loan.
nw_status nw_client_start_loan(nw_client *client,
                               nw_loan **loan,
                               int64_t timeout_ns,
                               uint64_t *out);

// Waits for the reply to a call, which ends it. After a timeout it stays open.
nw_status nw_client_wait(nw_client *client, uint64_t call, int64_t timeout_ns, nw_message **out);

// Waits for a call for which nw_client_wait returns at once. NW_NO_CALL if no call is open.
nw_status nw_client_wait_any(nw_client *client, int64_t timeout_ns, uint64_t *out);

// A call for which nw_client_wait returns at once, or NW_NO_CALL.
nw_status nw_client_try_wait_any(nw_client *client, uint64_t *out);

// Ends a call and discards its reply. The server is not told.
nw_status nw_client_cancel(nw_client *client, uint64_t call);

// A descriptor that is readable until nw_client_try_wait_any gives NW_NO_CALL, and again when that
// may have changed. The client closes it.
nw_status nw_client_descriptor(nw_client *client, int *out);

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

// Takes a sender on any scheme but udp, also if it fails.
//
// `relative` is 0, or the parent or child of this process that reads the stream. If that process
// goes, a wait fails with NW_PEER_LOST on every scheme. Both sides must name the other, or neither.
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

// After nw_writer_end has succeeded, it is as nw_sender_close. Before, it cuts the stream: the
// reader gets what was flushed, and then NW_PEER_LOST.
nw_status nw_writer_close(nw_writer *writer);

// Takes a receiver, as nw_writer_open takes a sender.
nw_status nw_reader_open(nw_receiver *receiver, int relative, nw_reader **out);

// Waits for the next bytes, which last until the next call. At the end of the stream `*size` is 0.
nw_status nw_reader_next(nw_reader *reader, int64_t timeout_ns, const void **data, size_t *size);

void nw_reader_close(nw_reader *reader);

// Joins a topic on shm:// or nats://, with or without subscribers.
nw_status nw_publisher_open(const char *address, nw_publisher **out);

// Publishes a message to all or to none. It waits only for subscribers with ?overflow=block.
nw_status nw_publisher_send(nw_publisher *publisher,
                            const void *data,
                            size_t size,
                            uint8_t tag,
                            int64_t timeout_ns);

// As nw_sender_loan.
nw_status nw_publisher_loan(nw_publisher *publisher, size_t size, nw_loan **out);

// As nw_sender_send_loan.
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

// As nw_sender_close.
nw_status nw_publisher_close(nw_publisher *publisher);

// As nw_sender_abort.
void nw_publisher_abort(nw_publisher *publisher);

// Joins a topic, and gets all that is published after this returns.
nw_status nw_subscriber_open(const char *address, nw_subscriber **out);

// As nw_receiver_recv. NW_LAGGED comes once before the message that follows a gap, unless either
// end chose ?depth or ?overflow=drop.
nw_status nw_subscriber_recv(nw_subscriber *subscriber, int64_t timeout_ns, nw_message **out);

// How many messages were lost before the last receive, from all publishers. 0 for a null handle.
uint64_t nw_subscriber_missed(const nw_subscriber *subscriber);

// As nw_receiver_descriptor.
nw_status nw_subscriber_descriptor(nw_subscriber *subscriber, int *out);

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

// Takes the sender, also if it fails. It must have no loans.
nw_status nw_sender_into_token(nw_sender *sender, nw_sender_token **out);

// Takes the token, also if it fails.
nw_status nw_sender_token_open(nw_sender_token *token, nw_sender **out);

void nw_sender_token_free(nw_sender_token *token);

// Takes the receiver, also if it fails. It must own no name, and no large message may be in use.
nw_status nw_receiver_into_token(nw_receiver *receiver, nw_receiver_token **out);

// Takes the token, also if it fails.
nw_status nw_receiver_token_open(nw_receiver_token *token, nw_receiver **out);

void nw_receiver_token_free(nw_receiver_token *token);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NEARWIRE_H */
