/*
 * The protocol for a mirrored volume: which copies are current, and which gateway may use them. hazel-local's `mirror` module and
 * the catalog follow it. scripts/check-model checks it, and that it fails WITHOUT each rule.
 *
 * The volume has one sector, whose writes are numbered. Each atomic block is one call to a disk or to the broker. Any call
 * may be delayed for ever, which stands for a partition, a frozen machine and a crash of a gateway alike. A gateway may
 * give up on a copy at any time, and another may take over at any time. A gateway does one thing at a time, so a resync
 * beside writes is not modelled. Nor are damaged sectors, or whether service resumes.
 */

/* The rules. */
#define ALL_COPIES 1       /* A write is acknowledged only when every current copy has it. */
#define RESEND 2           /* A copy that has lost its cache is not read until it has the last write again. */
#define FLUSH_FIRST 3      /* The copies that stay are brought up to date and flushed before another is dropped. */
#define COMPARE_AND_SWAP 4 /* The broker changes the list only for the gateway that has the current epoch. */
#define ANCHOR 5           /* Every current copy anchors a new list before the gateway goes on. */
#define LAST_COPY 6        /* The last copy is never dropped. */
#define RESYNC 7           /* A copy is brought up to date and flushed before it is listed. */
#define NEW_EPOCH 8        /* A takeover raises the epoch. */
#define FENCE 9            /* A disk refuses any call under a lower epoch than it has heard of. */
#define LEASE 10           /* A gateway reads only while every current copy has lately confirmed it. */
#define WAIT 11            /* A takeover waits until those confirmations have run out. */
#define AGREE 12           /* A takeover makes the copies agree before it serves. */
#define KEPT_ALL 13        /* It does so in favour of a copy that has kept its cache. If none has, it reports a loss. */
#define ASK_DISKS 14       /* A restored broker asks every disk, and believes the list with the highest epoch. */
#define FENCE_ON_ASK 15    /* Asking fences the disk against every epoch that the lost broker may have given out. */

#ifndef WITHOUT
#define WITHOUT 0
#endif
#define HOLDS(rule) (WITHOUT != rule)

/* The bounds COPIES, GATEWAYS, WRITES, CHANGES (drops and additions) and CUTS come from the script. */
#define ALL ((1 << COPIES) - 1)
#define HAS(set, member) (((set) >> (member)) & 1)
/* Above any epoch that the first broker can reach. */
#define RESTORED_EPOCH 100

/* The broker. */
byte epoch = 1, list = ALL;
bool is_serving = true;

/* The disks. A power cut undoes only `cached`. */
byte cached[COPIES], durable[COPIES], fence[COPIES] = 1, anchored_epoch[COPIES] = 1, anchored_list[COPIES] = ALL;
/* The copies that have lost their cache since they were last written. */
byte marked;

/* For each gateway, the copies that are known to have its last write, and those that have lately confirmed it. */
byte has_last[GATEWAYS], confirmed[GATEWAYS];

/* What hosts have been told, and the copies that have not lost their cache since they got the acknowledged write. */
byte acknowledged, flushed, intact;
bool is_loss_reported;

byte writes, changes, cuts, takeovers;

#define ADMITS(c) (!HOLDS(FENCE) || own_epoch >= fence[c])
#define IS_WHOLE ((has_last[me] & own_list) == own_list)

inline any_copy() {
    if
    :: c = 0
    :: c = 1
    :: COPIES > 2 -> c = 2
    fi
}

/* Any answer is a confirmation. It lasts until a takeover has waited it out, since a shorter one only forbids reads. */
inline hear() {
    fence[c] = (own_epoch > fence[c] -> own_epoch : fence[c]); confirmed[me] = confirmed[me] | 1 << c
}

inline store() {
    hear(); cached[c] = value; marked = marked & ~(1 << c); has_last[me] = has_last[me] | 1 << c
}

inline acknowledge_if_done() {
    if
    :: is_writing && (IS_WHOLE || !HOLDS(ALL_COPIES)) ->
        is_writing = false;
        if
        :: value > acknowledged -> acknowledged = value; intact = own_list; is_loss_reported = false
        :: else
        fi
    :: else
    fi
}

inline store_and_flush(copies) {
    for (c : 0 .. COPIES - 1) {
        if
        :: atomic { HAS(copies, c) && ADMITS(c) -> store(); durable[c] = value }
        :: !HAS(copies, c)
        fi
    }
}

inline change_list() {
    atomic {
        is_serving && (epoch == own_epoch || !HOLDS(COMPARE_AND_SWAP)) ->
        epoch++; list = new_list; own_epoch = epoch; own_list = new_list; new_list = 0
    }
    for (c : 0 .. COPIES - 1) {
        if
        :: atomic { HOLDS(ANCHOR) && HAS(own_list, c) && ADMITS(c) -> hear(); anchored_epoch[c] = own_epoch; anchored_list[c] = own_list }
        :: !HOLDS(ANCHOR) || !HAS(own_list, c)
        fi
    }
}

inline take_over() {
    atomic { is_serving && takeovers + 1 == me -> takeovers++; epoch = epoch + HOLDS(NEW_EPOCH); own_epoch = epoch; own_list = list }
    for (c : 0 .. COPIES - 1) {
        if
        :: atomic {
            HAS(own_list, c) && ADMITS(c) ->
            hear(); new_list = new_list | 1 << c;
            if
            :: !is_settled && (!HAS(marked, c) || !HOLDS(KEPT_ALL)) -> value = cached[c]; is_settled = true
            :: !is_settled && HAS(marked, c) && HOLDS(KEPT_ALL) -> value = cached[c]
            :: is_settled
            fi
        }
        :: true /* It does not answer in time. */
        fi
    }
    atomic {
        is_settled || new_list == own_list ->
        is_loss_reported = is_loss_reported || !is_settled; is_settled = false;
        /* Only a copy that it has fenced gives the others no new confirmation while it waits. */
        for (c : 0 .. GATEWAYS - 1) {
            confirmed[c] = (HOLDS(WAIT) && c < me -> confirmed[c] & ~new_list : confirmed[c])
        }
        has_last[me] = (HOLDS(AGREE) -> 0 : new_list & ~marked)
    }
    if
    :: HOLDS(AGREE) -> store_and_flush(new_list)
    :: else
    fi;
    change_list()
}

proctype Gateway(byte me) {
    byte own_epoch = 1, own_list = ALL, new_list, value, c;
    bool is_writing, is_settled;

    if
    :: me > 0 -> take_over()
    :: else
    fi;
    do
    :: atomic { !is_writing && writes < WRITES -> writes++; value = writes; has_last[me] = 0; is_writing = true }
    :: atomic {
        any_copy();
        if
        :: HAS(own_list, c) && ADMITS(c) && !HAS(has_last[me], c) -> store(); acknowledge_if_done()
        :: HAS(own_list, c) && ADMITS(c) && !is_writing && (HAS(has_last[me], c) || !HOLDS(RESEND)) &&
                ((confirmed[me] & own_list) == own_list || !HOLDS(LEASE)) ->
            /* A read is never stale, unless every copy that had the write has lost its cache, and hosts were told. */
            assert(cached[c] >= flushed && (cached[c] >= acknowledged || is_loss_reported && intact == 0));
            acknowledged = cached[c]
        :: true
        fi;
        c = 0
    }
    :: !is_writing && value > flushed ->
        for (c : 0 .. COPIES - 1) {
            atomic {
                !HAS(own_list, c) || ADMITS(c) && HAS(has_last[me], c) ->
                durable[c] = (HAS(own_list, c) -> cached[c] : durable[c]);
                flushed = (c == COPIES - 1 && value > flushed -> value : flushed)
            }
        }
        c = 0
    :: atomic { changes < CHANGES -> changes++; any_copy(); new_list = own_list ^ 1 << c }
        new_list != 0 || !HOLDS(LAST_COPY);
        if
        :: HOLDS(FLUSH_FIRST) -> store_and_flush(new_list & own_list)
        :: else
        fi;
        if
        :: HOLDS(RESYNC) -> store_and_flush(new_list & ~own_list)
        :: else
        fi;
        change_list();
        atomic { acknowledge_if_done(); c = 0 }
    od
}

proctype PowerCuts() {
    byte c, g;
    do
    :: atomic {
        cuts < CUTS ->
        cuts++; any_copy();
        cached[c] = durable[c]; marked = marked | 1 << c; intact = intact & ~(1 << c);
        for (g : 0 .. GATEWAYS - 1) { has_last[g] = has_last[g] & ~(1 << c) }
        c = 0
    }
    od
}

/* The broker's store comes back from a backup that was made at the start. */
proctype Restore() {
    byte c, highest;
    atomic { is_serving = false; epoch = RESTORED_EPOCH; list = ALL }
    for (c : 0 .. COPIES - 1) {
        atomic {
            fence[c] = (HOLDS(FENCE_ON_ASK) -> RESTORED_EPOCH : fence[c]);
            if
            :: HOLDS(ASK_DISKS) && anchored_epoch[c] > highest -> highest = anchored_epoch[c]; list = anchored_list[c]
            :: else
            fi
        }
    }
    atomic { highest = 0; is_serving = true }
}

init {
    byte g;
    atomic {
        has_last[0] = ALL; confirmed[0] = ALL;
        for (g : 0 .. GATEWAYS - 1) { run Gateway(g) }
        run PowerCuts();
        run Restore()
    }
}
