// Nearwire for C++17: move-only handles over the C API, which close when they go out of scope.
//
//     nearwire::Receiver rx("shm://jobs");
//     nearwire::Sender tx("shm://jobs");
//     tx.send("hello");
//     std::cout << rx.recv(std::chrono::seconds(1)).str();
//
// A failure is a nearwire::Error. nearwire.h says more about each call.
#ifndef NEARWIRE_HPP
#define NEARWIRE_HPP

#include "nearwire/channel.hpp"
#include "nearwire/patterns.hpp"
#include "nearwire/stream.hpp"
#include "nearwire/subprocess.hpp"

#endif
