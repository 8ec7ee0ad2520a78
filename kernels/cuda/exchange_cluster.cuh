// The exchange within a cluster: asynchronous stores into the peers' shared memory, which count
// their bytes on an mbarrier there. The loop holds no fence. With PLAIN_BARRIER, plain stores and
// the cluster's own barrier take their place.
//
// Two buffers take turns. A peer can send for turn n + 2 only once it has this block's data for
// turn n + 1, and that leaves here after a block barrier that follows the last read of turn n.

#if __CUDA_ARCH__ >= 900

template <int BARRIERS_AT, int EXPECTED_BYTES>
struct Mailbox {
    unsigned turn = ~0u;

    DEVICE unsigned long long* barrier(unsigned side) const {
        return reinterpret_cast<unsigned long long*>(shared_memory() + BARRIERS_AT) + side;
    }
    DEVICE unsigned side() const { return turn % 2; }

    DEVICE void start() const {
        if (thread_index() < 2) mbarrier_init(barrier(thread_index()));
    }

    DEVICE void open() { ++turn; }

    // After a time-out the phases are out of step, so the mbarriers are left alone.
    DEVICE void send(const Seat& seat, int peer, void* place, const Packet& packet) const {
        if constexpr (PLAIN_BARRIER) return store_to_peer(peer, place, packet);
        if (!seat.timed_out) send_to_peer(peer, place, barrier(side()), packet);
    }

    DEVICE void wait(Seat& seat) const {
        if constexpr (PLAIN_BARRIER) return sync_cluster();
        if (thread_index() == THREADS - 1 && !seat.timed_out) {
            mbarrier_expect(barrier(side()), EXPECTED_BYTES);
        }
        sync_block();  // for the block's own share, which takes plain stores
        for (int spins = 0; !mbarrier_try_wait(barrier(side()), turn / 2 % 2); ++spins) {
            seat.timed_out |= spins == SPIN_LIMIT;
            if (seat.timed_out) break;
        }
    }
};

template <class Shape>
struct ClusterOperand {
    using Local = LocalOperand<Shape>;
    Mailbox<Shape::BARRIERS_AT, (PEERS - 1) * ROWS * Local::PEER_BYTES> mailbox;

    DEVICE void start(const Seat&) { mailbox.start(); }
    DEVICE unsigned char* buffer() const {
        return Local{}.buffer() + mailbox.side() * Local::BYTES;
    }

    DEVICE void publish(const Seat& seat, Values (&parts)[Shape::OPERANDS]) {
        mailbox.open();
        if (!seat.computes()) return;
        Local::write(seat, buffer(), parts);
        Local::template for_own_packets<PEERS - 1>(
            seat, buffer(), [&](int copy, int, int offset, const Packet& packet) {
                mailbox.send(seat, unsigned(seat.rank + 1 + copy) % PEERS, buffer() + offset,
                             packet);
            });
    }

    DEVICE const unsigned char* wait(Seat& seat) {
        mailbox.wait(seat);
        return buffer();
    }
};

template <class Shape>
struct ClusterResults {
    using Local = LocalResults<Shape>;
    static constexpr int PEER_BYTES = Shape::K_WARPS * ROWS * Local::PEER_OUTPUTS * sizeof(float);
    Mailbox<Shape::BARRIERS_AT, (PEERS - 1) * PEER_BYTES> mailbox;

    DEVICE void start(const Seat&) { mailbox.start(); }
    DEVICE unsigned char* buffer() const {
        return Local{}.buffer() + mailbox.side() * Local::BYTES;
    }
    DEVICE void open(const Seat&) { mailbox.open(); }

    DEVICE void deliver(const Seat& seat, int k_warp, int row, int output,
                        const Packet& sums) const {
        const int peer = output / Local::PEER_OUTPUTS, source = seat.rank * Shape::K_WARPS + k_warp;
        Packet* place = Local::place(buffer(), source, row, output % Local::PEER_OUTPUTS);
        if (peer == seat.rank) {
            *place = sums;
        } else {
            mailbox.send(seat, peer, place, sums);
        }
    }

    DEVICE void wait(Seat& seat) { mailbox.wait(seat); }
};

// The lanes of a segment share its peers.
template <class Shape>
struct ClusterRows {
    using Local = LocalRows<Shape>;
    Mailbox<Shape::BARRIERS_AT, (PEERS - 1) * ROWS * ROW_SEGMENTS * Shape::PACKETS * 16> mailbox;

    DEVICE void start(const Seat&) { mailbox.start(); }

    template <class Take>
    DEVICE void exchange(Seat& seat, const Packet (&packets)[Shape::PACKETS], Take take) {
        mailbox.open();
        Packet* all = Local::buffer(mailbox.side());
        sync_warp();  // the whole segment has read the last turn
#pragma unroll
        for (int first = 1; first < PEERS; first += SEGMENT) {
            const int ahead = first + seat.lane % SEGMENT;
            if (!seat.has_row() || ahead >= PEERS) continue;
#pragma unroll
            for (int i = 0; i < Shape::PACKETS; ++i) {
                mailbox.send(seat, unsigned(seat.rank + ahead) % PEERS,
                             all + Places<Shape>::own(seat) + i, packets[i]);
            }
        }
        Local::write(seat, all, packets);
        mailbox.wait(seat);
        Local::read(seat, all, take);
    }
};

#endif
