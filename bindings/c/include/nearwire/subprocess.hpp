// A forked child that runs a callable, with a stream each way.
#ifndef NEARWIRE_SUBPROCESS_HPP
#define NEARWIRE_SUBPROCESS_HPP

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <thread>

#include "stream.hpp"

namespace nearwire {

// Forks, and runs body(std::istream&, std::ostream&) in the child. An int that the body returns is
// the child's exit code. An exception is printed, and makes that 1.
//
// Going out of scope ends the child's input, discards its output, and reaps it. A child that takes
// over 5 seconds for that is killed, so call wait for one that may.
//
// As after any fork, the body must not need a lock that another thread may have held.
class Subprocess {
public:
    // Over two channels of any scheme but udp. On each, a side that goes before the end of its
    // stream is a PeerLost for the other.
    template <class Body,
              class = std::enable_if_t<std::is_invocable_v<Body&, std::istream&, std::ostream&>>>
    explicit Subprocess(Body&& body, const std::string& scheme = "shm")
        : state_(std::make_unique<State>()) {
        // A scheme that cannot carry a stream is refused while there is one process to say so.
        streambuf(Ends{{}, channel(scheme).rx}, getpid()).close_input();
        Ends down = channel(scheme);
        Ends up = channel(scheme);
        Tokens ours{std::move(down.tx).into_token(), std::move(up.rx).into_token()};
        Tokens theirs{std::move(up.tx).into_token(), std::move(down.rx).into_token()};
        if (fork()) {
            run([&] {
                ours = {};
                state_->open(theirs, state_->parent);
                return call(body);
            });
        }
        theirs = {};
        state_->open(ours, state_->child);
    }

    // Over streambufs that still reach each other after a fork, and outlive this object. The
    // parent writes to `to_child`, and the child reads from it. `from_child` is the other way.
    // They can only be flushed, so it is their part to show an end or a death, and to limit waits.
    template <class Body>
    Subprocess(Body&& body, std::streambuf& to_child, std::streambuf& from_child)
        : state_(std::make_unique<State>()) {
        to_child.pubsync();
        from_child.pubsync();
        if (fork()) {
            run([&] {
                state_->use(to_child, from_child);
                return call(body);
            });
        }
        state_->use(from_child, to_child);
    }

    // What the child writes.
    std::istream& in() { return state().in; }

    // What the child reads. Flush it before you wait for an answer.
    std::ostream& out() { return state().out; }

    pid_t pid() { return state().child; }

    // Sends what is buffered, and ends the child's input.
    void close() { state().close(); }

    // Ends the child's input, and waits for it. It gives the exit code, or minus the signal that
    // killed it. Read its output first: it waits while that is full, which on mq is 10 flushes.
    int wait(Timeout timeout = forever) {
        const Clock clock(timeout);
        if (!state().end_input(clock.left())) {
            throw TimedOut(NW_TIMED_OUT, ETIMEDOUT,
                           "nearwire: the subprocess has not read its input");
        }
        return state().reap(clock);
    }

    // Does nothing once the child has been reaped.
    void kill(int signal = SIGKILL) { state().kill(signal); }

private:
    struct Tokens {
        SenderToken tx;
        ReceiverToken rx;
    };

    class Clock {
    public:
        explicit Clock(Timeout timeout) noexcept : limit_(timeout.nanoseconds()) {}

        Timeout left() const noexcept {
            const auto passed = std::chrono::steady_clock::now() - start_;
            return limit_.count() < 0 ? forever : Timeout(limit_ - passed);
        }

        bool is_up() const noexcept { return left().nanoseconds() == 0; }

    private:
        std::chrono::nanoseconds limit_;
        std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
    };

    struct State {
        pid_t parent = getpid();
        pid_t child = 0;
        std::optional<int> status;
        // Null with the user's streambufs.
        std::unique_ptr<streambuf> own;
        std::istream in{nullptr};
        std::ostream out{nullptr};
        detail::Unwinding unwinding = detail::Unwinding::now();

        State() = default;
        State(const State&) = delete;
        State& operator=(const State&) = delete;

        ~State() {
            // A later fork has a copy of this object, but not the child.
            if (child > 0 && getpid() == parent && !status) {
                const Clock clock(std::chrono::seconds(5));
                quietly([&] { wind_down(clock); });
                quietly([&] { reap(clock); });
                kill(SIGKILL);
                quietly([&] { reap(Clock(forever)); });
            }
            if (own) {
                own->abort();
            }
        }

        void open(Tokens& tokens, pid_t relative) {
            own = std::make_unique<streambuf>(Ends{tokens.tx.open(), tokens.rx.open()}, relative);
            use(*own, *own);
            own->serve(out);
            in.exceptions(std::ios::badbit);
            out.exceptions(std::ios::badbit);
        }

        void use(std::streambuf& input, std::streambuf& output) {
            in.rdbuf(&input);
            out.rdbuf(&output);
        }

        void close() const {
            if (own) {
                own->set_failed(out.fail());
                own->close();
            } else if (out.rdbuf() != nullptr && out.rdbuf()->pubsync() != 0) {
                throw Error(NW_IO, EIO, "nearwire: a subprocess's stream could not be flushed");
            }
        }

        // False after a timeout. A child that has stopped reading is no error: its status tells.
        bool end_input(Timeout timeout) {
            bool has_ended = true;
            try {
                if (own) {
                    own->set_write_timeout(timeout);
                }
                if (own || !has_exited()) {
                    close();
                }
            } catch (const TimedOut&) {
                has_ended = false;
            } catch (const Error&) {
            }
            if (own) {
                own->set_write_timeout(forever);
            }
            return has_ended;
        }

        // Either side may be waiting for the other to read, so the two steps take turns.
        void wind_down(const Clock& clock) {
            // An input that an exception has cut short must not look whole.
            if (own && unwinding.has_failed()) {
                own->abort();
            }
            std::array<char, 4096> discarded{};
            for (bool has_ended = false, has_more = true; has_more && !clock.is_up();) {
                has_ended = has_ended || end_input(at_once);
                if (!own) {
                    return;
                }
                own->set_read_timeout(has_ended ? clock.left() : std::chrono::milliseconds(1));
                try {
                    has_more = own->sgetn(discarded.data(), discarded.size()) > 0;
                } catch (const TimedOut&) {
                }
            }
            end_input(clock.left());
        }

        bool has_exited() const noexcept {
            siginfo_t info{};
            const int options = WEXITED | WNOHANG | WNOWAIT;
            return status || waitid(P_PID, static_cast<id_t>(child), &info, options) != 0 ||
                   info.si_pid != 0;
        }

        int reap(const Clock& clock) {
            const int options = clock.left().nanoseconds() < 0 ? 0 : WNOHANG;
            for (std::chrono::microseconds pause(50); !status;) {
                int word = 0;
                const pid_t found = waitpid(child, &word, options);
                if (found == child) {
                    status = WIFEXITED(word) ? WEXITSTATUS(word) : -WTERMSIG(word);
                } else if (found < 0 && errno != EINTR) {
                    const int number = errno;
                    // Someone else has reaped it, and its id may be another process's by now.
                    status = 255;
                    throw Error(NW_IO, number,
                                "nearwire: cannot wait for a subprocess; is SIGCHLD ignored?");
                } else if (clock.is_up()) {
                    throw TimedOut(NW_TIMED_OUT, ETIMEDOUT,
                                   "nearwire: the subprocess is still running");
                } else if (found == 0) {
                    std::this_thread::sleep_for(pause);
                    pause = std::min(2 * pause, std::chrono::microseconds(10'000));
                }
            }
            return *status;
        }

        void kill(int signal) const noexcept {
            if (child > 0 && !status) {
                ::kill(child, signal);
            }
        }
    };

    template <class Step>
    static void quietly(Step step) noexcept {
        try {
            step();
        } catch (...) {
        }
    }

    static void flush_standard_streams() {
        std::cout.flush();
        std::clog.flush();
        static_cast<void>(std::fflush(nullptr));
    }

    State& state() {
        if (!state_) {
            throw Error(NW_INVALID_ARGUMENT, EINVAL,
                        "nearwire: this subprocess has been moved from");
        }
        return *state_;
    }

    // True in the child.
    bool fork() {
        // What is buffered would otherwise be written by both processes.
        flush_standard_streams();
        const pid_t child = ::fork();
        if (child < 0) {
            const int number = errno;
            throw Error(NW_EXHAUSTED, number,
                        "nearwire: cannot fork: " + std::generic_category().message(number));
        }
        state_->child = child;
        return child == 0;
    }

    template <class Body>
    int call(Body& body) {
        if constexpr (std::is_void_v<std::invoke_result_t<Body&, std::istream&, std::ostream&>>) {
            body(state_->in, state_->out);
            return 0;
        } else {
            return body(state_->in, state_->out);
        }
    }

    // The rest of the child's life. It runs no destructor or exit handler of the parent's.
    template <class Life>
    [[noreturn]] void run(Life life) noexcept {
        int code = 1;
        try {
            const int returned = life();
            state_->close();
            code = returned;
        } catch (const std::exception& error) {
            static_cast<void>(
                std::fprintf(stderr, "nearwire: a subprocess threw: %s\n", error.what()));
        } catch (...) {
            static_cast<void>(std::fputs("nearwire: a subprocess threw\n", stderr));
        }
        // After an exception the output is sent but not ended, so that it does not look whole.
        if (state_->out.rdbuf() != nullptr) {
            quietly([&] { state_->out.rdbuf()->pubsync(); });
        }
        if (state_->own) {
            state_->own->close_input();
        }
        quietly(flush_standard_streams);
        _exit(code);
    }

    std::unique_ptr<State> state_;
};

}  // namespace nearwire

#endif
