// The list of live names on shm://.
#ifndef NEARWIRE_NAMES_HPP
#define NEARWIRE_NAMES_HPP

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "handle.hpp"

namespace nearwire {

// What the owner of a name is. A channel's owner is a receiver or a listener.
enum class Kind {
    channel = NW_KIND_CHANNEL,
    server = NW_KIND_SERVER,
    publisher = NW_KIND_PUBLISHER,
    subscriber = NW_KIND_SUBSCRIBER,
};

// One owner of a name, or one participant of a topic. nw_name explains each field. A count is empty
// if the process that has it is another user's, or in another container.
struct Status {
    std::string name;
    Kind kind = Kind::channel;
    std::uint64_t id = 0;
    std::optional<pid_t> pid;
    std::optional<std::uint64_t> peers, messages, backlog, drops;
};

// Lists the live names, sorted. Looking disturbs nobody, and works on stopped processes.
inline std::vector<Status> names() {
    detail::Handle<nw_name_list, nw_name_list_free> list;
    detail::check(nw_names(list.slot()));
    const auto if_known = [](std::uint64_t count) {
        return count != NW_UNKNOWN ? std::optional(count) : std::nullopt;
    };
    std::vector<Status> all(nw_name_list_size(list.get()));
    for (std::size_t index = 0; index < all.size(); ++index) {
        const nw_name& entry = *nw_name_list_get(list.get(), index);
        Status& status = all[index];
        status.name = entry.name;
        status.kind = static_cast<Kind>(entry.kind);
        status.id = entry.id;
        status.pid = entry.pid != 0 ? std::optional(entry.pid) : std::nullopt;
        status.peers = if_known(entry.peers);
        status.messages = if_known(entry.messages);
        status.backlog = if_known(entry.backlog);
        status.drops = if_known(entry.drops);
    }
    return all;
}

}  // namespace nearwire

#endif
