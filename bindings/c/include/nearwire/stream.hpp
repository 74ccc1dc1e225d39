// Standard streams over a channel, on any scheme but udp.
#ifndef NEARWIRE_STREAM_HPP
#define NEARWIRE_STREAM_HPP

#include <exception>
#include <istream>
#include <ostream>
#include <streambuf>

#include "channel.hpp"

namespace nearwire {

// Writes to a sender, reads from a receiver, or both. One thread may write while another reads.
// It throws on a failure, except that sync gives -1, as standard streams expect.
class streambuf : public std::streambuf {
public:
    explicit streambuf(Sender tx) : streambuf(Ends{std::move(tx), {}}) {}
    explicit streambuf(Receiver rx) : streambuf(Ends{{}, std::move(rx)}) {}

    // `relative` is 0, or the parent or child at the other end: see nw_writer_open.
    explicit streambuf(Ends ends, pid_t relative = 0) {
        if (ends.rx) {
            detail::check(nw_reader_open(ends.rx.release(), relative, reader_.slot()));
        }
        // With neither end, this is the call that reports the null handle.
        if (ends.tx || !reader_) {
            detail::check(nw_writer_open(ends.tx.release(), relative, writer_.slot()));
        }
    }

    // Ends the output as close does, but cannot report an error. If the stream has failed, or an
    // exception is ending the scope, the output is not ended, and freeing the writer aborts it.
    ~streambuf() override {
        if (writer_ && !failure_ && !has_failed_ && !unwinding_.has_failed()) {
            nw_writer_end(writer_.get(), write_timeout_.nanoseconds());
        }
    }

    // These limit each wait for bytes, and for room.
    void set_read_timeout(Timeout timeout) noexcept { read_timeout_ = timeout; }
    void set_write_timeout(Timeout timeout) noexcept { write_timeout_ = timeout; }

    // Names the stream that uses this buffer. A failed flush then throws an Error with its cause,
    // where it would otherwise only set badbit.
    void serve(const std::ios_base& stream) noexcept { stream_ = &stream; }

    // Tells the buffer whether its stream is in a failed state. Such a stream discards what is
    // written to it, which the buffer cannot see by itself.
    void set_failed(bool has_failed) noexcept { has_failed_ = has_failed; }

    // Sends what is buffered, and ends the output. After a timeout it can be repeated. If the
    // stream has failed, bytes may be missing, so it aborts and throws.
    void close() {
        if (failure_) {
            abort();
            std::rethrow_exception(std::exchange(failure_, nullptr));
        }
        if (writer_ && has_failed_) {
            abort();
            throw Error(NW_IO, EIO,
                        "nearwire: the stream had failed, so it was cut; if nothing is missing, "
                        "call clear() before close()");
        }
        if (writer_) {
            detail::check(nw_writer_end(writer_.get(), write_timeout_.nanoseconds()));
            writer_.close();
        }
    }

    // Aborts the output. The reader gets what was flushed, and then PeerLost.
    void abort() noexcept { writer_ = {}; }

    // Stops reading, which the other side finds as a close.
    void close_input() noexcept {
        setg(nullptr, nullptr, nullptr);
        reader_.close();
    }

    // Stops reading, and gives the receiver back for the next stream. What has not been read of the
    // present message is dropped.
    Receiver into_receiver() {
        setg(nullptr, nullptr, nullptr);
        return Receiver(detail::result<nw_receiver*>(nw_reader_into_receiver, reader_.release()));
    }

protected:
    std::streamsize xsputn(const char* data, std::streamsize count) override {
        if (!writer_) {
            throw Closed(NW_CLOSED, EPIPE, "nearwire: this stream is not open for writing");
        }
        try {
            const auto size = static_cast<std::size_t>(count);
            for (std::size_t done = 0; done < size;) {
                done += detail::result<std::size_t>(nw_writer_write, writer_.get(), data + done,
                                                    size - done, write_timeout_.nanoseconds());
            }
            if (is_unbuffered()) {
                detail::check(flush());
            }
        } catch (const Error&) {
            failure_ = std::current_exception();
            throw;
        }
        has_failed_ = false;
        return count;
    }

    int_type overflow(int_type next) override {
        if (!traits_type::eq_int_type(next, traits_type::eof())) {
            const char byte = traits_type::to_char_type(next);
            xsputn(&byte, 1);
        }
        return traits_type::not_eof(next);
    }

    int sync() override {
        const nw_status status = flush();
        has_failed_ = status != NW_OK;
        if (stream_ == nullptr) {
            return has_failed_ ? -1 : 0;
        }
        // With unitbuf, a stream calls this from a destructor after each write, where a throw would
        // end the program. xsputn has then flushed already, and thrown any error.
        if (!is_unbuffered()) {
            detail::check(status);
        }
        return 0;
    }

    int_type underflow() override {
        if (gptr() == egptr() && reader_) {
            setg(nullptr, nullptr, nullptr);
            const void* data = nullptr;
            const auto size = detail::result<std::size_t>(nw_reader_next, reader_.get(),
                                                          read_timeout_.nanoseconds(), &data);
            // The bytes are read in place. Dropping const is safe, since this buffer never writes
            // to its get area.
            char* start = size > 0 ? const_cast<char*>(static_cast<const char*>(data)) : nullptr;
            setg(start, start, start + size);
        }
        return gptr() != egptr() ? traits_type::to_int_type(*gptr()) : traits_type::eof();
    }

private:
    bool is_unbuffered() const {
        return stream_ != nullptr && (stream_->flags() & std::ios::unitbuf) != 0;
    }

    nw_status flush() const noexcept {
        return writer_ ? nw_writer_flush(writer_.get(), write_timeout_.nanoseconds()) : NW_OK;
    }

    detail::Handle<nw_reader, nw_reader_close> reader_;
    detail::Handle<nw_writer, nw_writer_close> writer_;
    Timeout read_timeout_, write_timeout_;
    const std::ios_base* stream_ = nullptr;
    // The error of a failed write. Some inserters swallow exceptions, so close throws it again.
    std::exception_ptr failure_;
    // Whether its stream has failed, and has not been seen to work since.
    bool has_failed_ = false;
    detail::Unwinding unwinding_ = detail::Unwinding::now();
};

// A standard stream that owns its streambuf. A dead peer or a timeout is an Error, and so cannot
// pass for the end of the stream. After exceptions(goodbit) it only sets badbit.
template <class Standard, class End>
class basic_stream : public Standard {
public:
    explicit basic_stream(End owned)
        : basic_stream(std::make_unique<streambuf>(std::move(owned))) {}

    basic_stream(basic_stream&& other) noexcept : basic_stream(other, std::move(other.buffer_)) {}

    ~basic_stream() override { tell_buffer_of_failure(); }

    void set_timeout(Timeout timeout) noexcept {
        if (buffer_) {
            buffer_->set_read_timeout(timeout);
            buffer_->set_write_timeout(timeout);
        }
    }

    // Sends what is buffered, and ends the output. A stream that has failed aborts, and throws.
    void close() {
        tell_buffer_of_failure();
        if (buffer_) {
            buffer_->close();
        }
    }

    // Aborts the output. The reader gets what was flushed, and then PeerLost.
    void abort() noexcept {
        if (buffer_) {
            buffer_->abort();
        }
    }

    // Stops reading, and gives the receiver back for the next stream.
    Receiver into_receiver() {
        if (!buffer_) {
            throw Error(NW_INVALID_ARGUMENT, EINVAL, "nearwire: this stream has been moved from");
        }
        return buffer_->into_receiver();
    }

private:
    void tell_buffer_of_failure() noexcept {
        // Reading to the end of the input sets failbit with eofbit, and harms no output. Without
        // eofbit, failbit counts as a failure: it may be just a failed parse, but it is also the
        // only trace of inserting a streambuf that threw.
        const bool has_read_all = std::is_base_of_v<std::istream, Standard> && this->eof();
        if (buffer_) {
            buffer_->set_failed(has_read_all ? this->bad() : this->fail());
        }
    }

    // What is left of `other` has no streambuf, and fails quietly.
    basic_stream(basic_stream& other, std::unique_ptr<streambuf> buffer) noexcept
        : Standard(static_cast<Standard&&>(other)), buffer_(std::move(buffer)) {
        this->set_rdbuf(buffer_.get());
        if (buffer_) {
            buffer_->serve(*this);
        }
        other.exceptions(std::ios::goodbit);
        other.std::ios::rdbuf(nullptr);
    }

    explicit basic_stream(std::unique_ptr<streambuf> buffer)
        : Standard(buffer.get()), buffer_(std::move(buffer)) {
        this->exceptions(std::ios::badbit);
        buffer_->serve(*this);
    }

    std::unique_ptr<streambuf> buffer_;
};

using istream = basic_stream<std::istream, Receiver>;
using ostream = basic_stream<std::ostream, Sender>;
using iostream = basic_stream<std::iostream, Ends>;

}  // namespace nearwire

#endif
