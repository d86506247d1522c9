//! The arena is process-wide, so it has a test program to itself.

use std::thread;

use hazel_buf::{ALIGNMENT, Arena, Buf};

/// Takes buffers until one comes from the heap.
fn exhaust(arena: &Arena, len: usize) -> Vec<Buf> {
    std::iter::repeat_with(|| Buf::recycled(len)).take_while(|buf| arena.contains(buf)).collect()
}

#[test]
fn buffers_come_from_the_arena_while_it_lasts_and_all_return_to_it() {
    let earlier = Buf::zeroed(4096);
    assert!(Arena::get().is_none());
    let arena = Arena::reserve();
    assert!(arena.addresses().start.is_multiple_of(ALIGNMENT) && !arena.contains(&earlier));
    drop(earlier);
    assert!(arena.contains(&Buf::recycled(4096)) && !arena.contains(&Buf::recycled(2 << 20)));

    let mut large = exhaust(arena, 128 << 10);
    assert!(large.len() * (128 << 10) > 80 << 20, "a resend log must fit");
    large.sort_by_key(|buf| buf.as_ptr());
    assert!(large.windows(2).all(|pair| pair[0].as_ptr_range().end <= pair[1].as_ptr()));
    assert_eq!(Buf::zeroed(128 << 10).len(), 128 << 10);
    assert!(exhaust(arena, 8192).len() >= 512, "other sizes keep their share");

    let count = large.len();
    let shared: Vec<_> = large.into_iter().map(Buf::freeze).collect();
    thread::spawn(move || drop(shared)).join().unwrap();
    assert_eq!(exhaust(arena, 128 << 10).len(), count);
}
