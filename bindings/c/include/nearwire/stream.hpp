// Standard streams over a channel, on any scheme but udp.
#ifndef NEARWIRE_STREAM_HPP
#define NEARWIRE_STREAM_HPP

#include <istream>
#include <ostream>
#include <streambuf>

#include "channel.hpp"

namespace nearwire {

// Writes to a sender, reads from a receiver, or both. One thread may write while another reads.
// Its failures are exceptions.
class streambuf : public std::streambuf {
public:
    explicit streambuf(Sender tx) : streambuf(Ends{std::move(tx), {}}) {}
    explicit streambuf(Receiver rx) : streambuf(Ends{{}, std::move(rx)}) {}

    // `relative` is as for nw_writer_open.
    explicit streambuf(Ends ends, pid_t relative = 0) {
        if (ends.rx) {
            detail::check(nw_reader_open(ends.rx.release(), relative, reader_.slot()));
        }
        if (ends.tx || !reader_) {
            detail::check(nw_writer_open(ends.tx.release(), relative, &writer_));
        }
    }

    streambuf(const streambuf&) = delete;
    streambuf& operator=(const streambuf&) = delete;

    // Does what close does, but cannot report an error.
    ~streambuf() override {
        if (writer_ != nullptr) {
            nw_writer_finish(writer_, timeout_.nanoseconds());
        }
    }

    // Limits each wait for room or for bytes.
    void set_timeout(Timeout timeout) noexcept { timeout_ = timeout; }

    // Sends what is buffered, and ends the output. The input goes on.
    void close() {
        if (writer_ != nullptr) {
            detail::check(
                nw_writer_finish(std::exchange(writer_, nullptr), timeout_.nanoseconds()));
        }
    }

    // Stops reading, which the other side finds as a close.
    void close_input() noexcept {
        setg(nullptr, nullptr, nullptr);
        reader_.close();
    }

protected:
    std::streamsize xsputn(const char* data, std::streamsize count) override {
        if (writer_ == nullptr) {
            throw Closed(NW_CLOSED, EPIPE, "nearwire: this stream is not open for writing");
        }
        for (std::size_t done = 0, size = static_cast<std::size_t>(count); done < size;) {
            done += detail::result<std::size_t>(nw_writer_write, writer_, data + done, size - done,
                                                timeout_.nanoseconds());
        }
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
        detail::check(writer_ != nullptr ? nw_writer_flush(writer_, timeout_.nanoseconds())
                                         : NW_OK);
        return 0;
    }

    int_type underflow() override {
        if (gptr() == egptr() && reader_) {
            setg(nullptr, nullptr, nullptr);
            const void* data = nullptr;
            const auto size = detail::result<std::size_t>(nw_reader_next, reader_.get(),
                                                          timeout_.nanoseconds(), &data);
            // The message is read where it lies. A streambuf never writes to its get area.
            char* start = size > 0 ? const_cast<char*>(static_cast<const char*>(data)) : nullptr;
            setg(start, start, start + size);
        }
        return gptr() != egptr() ? traits_type::to_int_type(*gptr()) : traits_type::eof();
    }

private:
    detail::Handle<nw_reader, nw_reader_close> reader_;
    nw_writer* writer_ = nullptr;
    Timeout timeout_;
};

// A standard stream that owns its streambuf. A dead peer or a timeout is an Error, and so cannot
// pass for the end of the stream. After exceptions(goodbit) it only sets badbit.
template <class Standard, class End>
class basic_stream : public Standard {
public:
    explicit basic_stream(End own) : basic_stream(std::make_unique<streambuf>(std::move(own))) {}

    basic_stream(basic_stream&& other) noexcept
        : Standard(std::move(other)), buffer_(std::move(other.buffer_)) {
        this->set_rdbuf(buffer_.get());
        other.set_rdbuf(nullptr);
        other.exceptions(std::ios::goodbit);
        other.clear();
    }

    void set_timeout(Timeout timeout) noexcept {
        if (buffer_) {
            buffer_->set_timeout(timeout);
        }
    }

    // Sends what is buffered, and ends the output.
    void close() {
        if (buffer_) {
            buffer_->close();
        }
    }

private:
    explicit basic_stream(std::unique_ptr<streambuf> buffer)
        : Standard(buffer.get()), buffer_(std::move(buffer)) {
        this->exceptions(std::ios::badbit);
    }

    std::unique_ptr<streambuf> buffer_;
};

using istream = basic_stream<std::istream, Receiver>;
using ostream = basic_stream<std::ostream, Sender>;
using iostream = basic_stream<std::iostream, Ends>;

}  // namespace nearwire

#endif
