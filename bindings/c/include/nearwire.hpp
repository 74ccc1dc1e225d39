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

#include "nearwire/address.hpp"
#include "nearwire/capabilities.hpp"
#include "nearwire/channel.hpp"
#include "nearwire/names.hpp"
#include "nearwire/service.hpp"
#include "nearwire/stream.hpp"
#include "nearwire/subprocess.hpp"
#include "nearwire/topic.hpp"
#include "nearwire/typed.hpp"
#include "nearwire/wait_set.hpp"

namespace nearwire {

// The library's version, such as "1.2.3".
inline const char* version() noexcept { return nw_version(); }

}  // namespace nearwire

#endif
