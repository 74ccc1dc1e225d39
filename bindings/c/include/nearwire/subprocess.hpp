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
    // Connects to the child with two channels of any scheme but udp. If either process goes before
    // it has ended its output, the other gets PeerLost.
    template <class Body,
              class = std::enable_if_t<std::is_invocable_v<Body&, std::istream&, std::ostream&>>>
    explicit Subprocess(Body&& body, const std::string& scheme = "shm")
        : state_(std::make_unique<State>()) {
        // Try the scheme before the fork, so that one that cannot carry a stream throws here, and
        // not in the child too.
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

    // Connects to the child with your own streambufs, which must work across a fork and outlive
    // this object. The parent writes to `to_child`, and the child reads from it. `from_child` is
    // the other way. This class can only flush them, so they must show an end or a death, and limit
    // their waits, by themselves.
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
    // killed it. Read its output first, since a child cannot finish while that channel is full.
    // On mq, 10 flushes fill it.
    int wait(Timeout timeout = forever) {
        const Deadline deadline(timeout);
        if (!state().end_input(deadline.left())) {
            throw TimedOut(NW_TIMED_OUT, ETIMEDOUT,
                           "nearwire: the subprocess has not read its input");
        }
        return state().reap(deadline);
    }

    // Does nothing once the child has been reaped.
    void kill(int signal = SIGKILL) { state().kill(signal); }

private:
    struct Tokens {
        SenderToken tx;
        ReceiverToken rx;
    };

    using Deadline = detail::Deadline;

    // It lives on the heap, so that the streams keep their addresses when a Subprocess is moved.
    struct State {
        pid_t parent = getpid();
        pid_t child = 0;
        std::optional<int> status;
        // Null with the user's streambufs.
        std::unique_ptr<streambuf> buffer;
        std::istream in{nullptr};
        std::ostream out{nullptr};
        detail::Unwinding unwinding = detail::Unwinding::now();

        State() = default;
        State(const State&) = delete;
        State& operator=(const State&) = delete;

        ~State() {
            // A process that is forked later has a copy of this object too, but is not the child's
            // parent, and must leave it alone.
            if (child > 0 && getpid() == parent && !status) {
                const Deadline deadline(std::chrono::seconds(5));
                ignore_errors([&] { end_input_and_discard_output(deadline); });
                ignore_errors([&] { reap(deadline); });
                kill(SIGKILL);
                ignore_errors([&] { reap(Deadline(forever)); });
            }
            if (buffer) {
                buffer->abort();
            }
        }

        void open(Tokens& tokens, pid_t relative) {
            buffer =
                std::make_unique<streambuf>(Ends{tokens.tx.open(), tokens.rx.open()}, relative);
            use(*buffer, *buffer);
            buffer->serve(out);
            in.exceptions(std::ios::badbit);
            out.exceptions(std::ios::badbit);
        }

        void use(std::streambuf& input, std::streambuf& output) {
            in.rdbuf(&input);
            out.rdbuf(&output);
        }

        void close() const {
            if (buffer) {
                buffer->set_failed(out.fail());
                buffer->close();
            } else if (out.rdbuf() != nullptr && out.rdbuf()->pubsync() != 0) {
                throw Error(NW_IO, EIO, "nearwire: a subprocess's stream could not be flushed");
            }
        }

        // Ends the child's input, and gives false after a timeout. Other errors mean that the child
        // has stopped reading. They are ignored, since its exit code says whether it failed.
        bool end_input(Timeout timeout) {
            bool has_ended = true;
            try {
                if (buffer) {
                    buffer->set_write_timeout(timeout);
                }
                if (buffer || !has_exited()) {
                    close();
                }
            } catch (const TimedOut&) {
                has_ended = false;
            } catch (const Error&) {
            }
            if (buffer) {
                buffer->set_write_timeout(forever);
            }
            return has_ended;
        }

        // Ends the child's input and discards its output. The input may be full until the child can
        // write, and the child may not finish until its input ends, so the two steps take turns.
        void end_input_and_discard_output(const Deadline& deadline) {
            // An input that an exception has cut short must not look whole.
            if (buffer && unwinding.has_failed()) {
                buffer->abort();
            }
            std::array<char, 4096> discarded{};
            bool has_ended = false;
            bool has_more = true;
            while (has_more && !deadline.has_passed()) {
                has_ended = has_ended || end_input(at_once);
                if (!buffer) {
                    return;
                }
                buffer->set_read_timeout(has_ended ? deadline.left()
                                                   : std::chrono::milliseconds(1));
                try {
                    has_more = buffer->sgetn(discarded.data(), discarded.size()) > 0;
                } catch (const TimedOut&) {
                }
            }
            end_input(deadline.left());
        }

        bool has_exited() const noexcept {
            siginfo_t info{};
            const int options = WEXITED | WNOHANG | WNOWAIT;
            return status || waitid(P_PID, static_cast<id_t>(child), &info, options) != 0 ||
                   info.si_pid != 0;
        }

        int reap(const Deadline& deadline) {
            const int options = deadline.left().nanoseconds() < 0 ? 0 : WNOHANG;
            for (std::chrono::microseconds pause(50); !status;) {
                int raw_status = 0;
                const pid_t found = waitpid(child, &raw_status, options);
                if (found == child) {
                    status =
                        WIFEXITED(raw_status) ? WEXITSTATUS(raw_status) : -WTERMSIG(raw_status);
                } else if (found < 0 && errno != EINTR) {
                    const int number = errno;
                    // Someone else has reaped it, and its id may be another process's by now.
                    status = 255;
                    throw Error(NW_IO, number,
                                "nearwire: cannot wait for a subprocess; is SIGCHLD ignored?");
                } else if (deadline.has_passed()) {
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
    static void ignore_errors(Step step) noexcept {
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

    // Gives true in the child, and false in the parent.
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

    // Runs `child_main` in the child, and exits. It runs no destructor or exit handler of the
    // parent's.
    template <class Main>
    [[noreturn]] void run(Main child_main) noexcept {
        int code = 1;
        try {
            const int returned = child_main();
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
            ignore_errors([&] { state_->out.rdbuf()->pubsync(); });
        }
        if (state_->buffer) {
            state_->buffer->close_input();
        }
        ignore_errors(flush_standard_streams);
        _exit(code);
    }

    std::unique_ptr<State> state_;
};

}  // namespace nearwire

#endif
