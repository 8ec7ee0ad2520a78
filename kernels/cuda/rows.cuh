// Means and variances over a sequence's features. Those of one round share one exchange.
//
// A row's threads form segments of at most a warp. Each segment sums its own units with shuffles,
// and sends the result to the row's other segments in the team, which are its sources. Sums are
// taken about a value from within the row, so that a large mean does not cancel the variance.

constexpr int SEGMENT = smaller(ROW_THREADS, 32), ROW_SEGMENTS = ROW_THREADS / SEGMENT;
constexpr int ROW_SOURCES = PEERS * ROW_SEGMENTS;

DEVICE int own_source(const Seat& seat) {
    return seat.rank * ROW_SEGMENTS + seat.unit / (SEGMENT * SPAN);
}

DEVICE float shuffled(float value, int lanes) {
    return float_of(shuffle_xor(bits_of(value), lanes));
}

// Of SLICES values of WIDTH units. It travels from word WORD of a round's packets: a plain sum, or
// with SPREAD the squared deviations and then the mean, which so keeps clear of a grid's tag.
template <int WORD, int WIDTH, int SLICES, bool SPREAD>
struct Statistic {
    static constexpr int UNITS = units_of(WIDTH), SEGMENT_UNITS = SEGMENT * SPAN;
    static constexpr bool IS_EVEN = PEERS * UNITS == WIDTH && ROW_THREADS * SPAN == UNITS;
    static constexpr float SHARE = 1.0f / (float(SLICES) * WIDTH);

    float origin = 0.0f, sum = 0.0f, squares = 0.0f;  // both sums are about the origin

    DEVICE void start(const Seat& seat, const Values (&slices)[SLICES]) {
        const int present = IS_EVEN ? SPAN : seat.present<WIDTH>();
        if (SPREAD) origin = shuffled(present > 0 ? slices[0].at[0] : 0.0f, seat.lane % SEGMENT);
#pragma unroll
        for (int i = 0; i < SLICES * SPAN; ++i) {
            const float value = i % SPAN < present ? slices[i / SPAN].at[i % SPAN] - origin : 0.0f;
            sum = i ? sum + value : value;
            if (SPREAD) squares += value * value;
        }
    }

    DEVICE void add_lanes(int lanes) {
        sum += shuffled(sum, lanes);
        if (SPREAD) squares += shuffled(squares, lanes);
    }

    // Starts again, about the segment's own mean.
    DEVICE void hand_over(const Seat& seat, Packet* packets) {
        unsigned* words = packets[WORD / 4].word + WORD % 4;
        words[0] = bits_of(sum);
        if constexpr (SPREAD) {
            const float count = larger(count_of(own_source(seat)), 1);
            const float shift = sum * (IS_EVEN ? 1.0f / count : reciprocal_approx(count));
            words[0] = bits_of(squares - sum * shift);
            words[1] = bits_of(origin += shift);
        }
        sum = squares = 0.0f;
    }

    DEVICE void take(int source, int index, const Packet& packet) {
        if (index != WORD / 4) return;
        const float first = float_of(packet.word[WORD % 4]);
        if constexpr (SPREAD) {
            const float distance = float_of(packet.word[WORD % 4 + 1]) - origin;
            const float weighted = count_of(source) * distance;
            sum += weighted;
            squares += weighted * distance + first;
        } else {
            sum += first;
        }
    }

    DEVICE float mean() const { return SPREAD ? origin + sum * SHARE : sum * SHARE; }
    DEVICE float variance() const { return relu((squares - sum * SHARE * sum) * SHARE); }

private:
    static DEVICE int count_of(int source) {
        if (IS_EVEN) return SLICES * SEGMENT_UNITS;
        const int of_block = smaller(UNITS, WIDTH - source / ROW_SEGMENTS * UNITS);
        const int left = of_block - source % ROW_SEGMENTS * SEGMENT_UNITS;
        return SLICES * larger(smaller(left, SEGMENT_UNITS), 0);
    }
};

// A round's packets are [ROWS][ROW_SOURCES][PACKETS]. Shape::LANES lanes share a row's sources.
template <class Shape>
struct Places {
    static constexpr int PACKETS = Shape::PACKETS, LANES = Shape::LANES;
    static constexpr int ALL = ROWS * ROW_SOURCES * PACKETS;
    static constexpr int READS = ceil_div(ROW_SOURCES, LANES) * PACKETS;

    static DEVICE int row_start(const Seat& seat) { return seat.row * ROW_SOURCES * PACKETS; }
    static DEVICE int own(const Seat& seat) { return row_start(seat) + own_source(seat) * PACKETS; }
    static DEVICE int source(const Seat& seat, int read) {
        return read / PACKETS * LANES + seat.lane % LANES;
    }
    // A lane past the last source reads that one again.
    static DEVICE int offset(const Seat& seat, int read) {
        const int last = ROW_SOURCES % LANES ? ROW_SOURCES - 1 : source(seat, read);
        return smaller(source(seat, read), last) * PACKETS + read % PACKETS;
    }
};

// Within one block. Two buffers take turns, since this may be a step's only barrier.
template <class Shape>
struct LocalRows {
    using Place = Places<Shape>;
    unsigned turn = 0;

    DEVICE void start(const Seat&) {}

    template <class Take>
    DEVICE void exchange(Seat& seat, const Packet (&packets)[Shape::PACKETS], Take take) {
        Packet* all = buffer(++turn % 2);
        write(seat, all, packets);
        sync_block();
        read(seat, all, take);
    }

    static DEVICE Packet* buffer(unsigned side) {
        return reinterpret_cast<Packet*>(shared_memory() + Shape::SUMS_AT) + side * Place::ALL;
    }

    static DEVICE void write(const Seat& seat, Packet* all, const Packet* packets) {
        if (!seat.has_row() || seat.lane % SEGMENT) return;
#pragma unroll
        for (int i = 0; i < Shape::PACKETS; ++i) all[Place::own(seat) + i] = packets[i];
    }

    template <class Take>
    static DEVICE void read(const Seat& seat, const Packet* all, Take take) {
        if (!seat.has_row()) return;
#pragma unroll
        for (int i = 0; i < Place::READS; ++i) {
            take(i, Packet(all[Place::row_start(seat) + Place::offset(seat, i)]));
        }
    }
};

template <class Shape, template <class> class Rows>
struct Round {
    Rows<Shape> rows;

    DEVICE void start(const Seat& seat) { rows.start(seat); }

    // Each statistic has been started, by the warps that compute.
    template <class... Statistics>
    DEVICE void run(Seat& seat, Statistics&... statistics) {
        auto add_lanes = [&](int count) {
#pragma unroll
            for (int lanes = 1; lanes < count; lanes *= 2) (statistics.add_lanes(lanes), ...);
        };
        if (seat.works()) add_lanes(SEGMENT);
        if constexpr (ROW_SOURCES > 1) {
            Packet packets[Shape::PACKETS] = {};
            (statistics.hand_over(seat, packets), ...);
            rows.exchange(seat, packets, [&](int read, const Packet& packet) {
                const int source = Places<Shape>::source(seat, read);
                if (ROW_SOURCES % Shape::LANES && source >= ROW_SOURCES) return;
                (statistics.take(source, read % Shape::PACKETS, packet), ...);
            });
            if (seat.works()) add_lanes(Shape::LANES);
        }
    }
};
