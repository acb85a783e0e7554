//! What threads of one process need to work together. None of it is shared between processes.

use alloc::boxed::Box;
use core::cell::UnsafeCell;
use core::ffi::{c_uint, c_void};
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr;
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use super::libc::{self, Opaque};
use super::system;

#[derive(Default)]
pub struct Mutex<T> {
    raw: UnsafeCell<Opaque>,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the lock reaches the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct Guard<'a, T>(&'a Mutex<T>, PhantomData<*const ()>);

impl<T> Mutex<T> {
    pub fn lock(&self) -> Guard<'_, T> {
        // SAFETY: zeroes are a mutex, and the guard's borrow keeps it in place.
        unsafe { libc::pthread_mutex_lock(self.raw.get()) };
        Guard(self, PhantomData)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this thread holds the lock.
        unsafe { libc::pthread_mutex_unlock(self.0.raw.get()) };
    }
}

/// A value that is made on first use and never dropped. Nobody waits for it: of two threads that
/// race, both make one, and one is kept.
pub struct Lazy<T: Sync>(AtomicPtr<T>);

impl<T: Sync> Lazy<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null or a leaked box.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub fn get_or_make(&self, make: impl FnOnce() -> Option<T>) -> Option<&'static T> {
        self.get().or_else(|| {
            let made = Box::into_raw(Box::new(make()?));
            _ = self.0.compare_exchange(ptr::null_mut(), made, Ordering::AcqRel, Ordering::Acquire);
            self.get()
        })
    }

    pub fn forget(&self) {
        self.0.store(ptr::null_mut(), Ordering::Release);
    }
}

/// One thread sleeps on it until another rings it.
#[derive(Default)]
pub struct Alarm(AtomicU32);

impl Alarm {
    pub fn wait(&self) {
        while self.0.swap(0, Ordering::SeqCst) == 0 {
            // SAFETY: the word is live, and there is no timeout.
            unsafe { libc::syscall(libc::SYS_FUTEX, &self.0, libc::FUTEX_WAIT_PRIVATE, 0, 0usize) };
        }
    }

    pub fn ring(&self) {
        self.0.store(1, Ordering::SeqCst);
        // SAFETY: the word is live.
        unsafe { libc::syscall(libc::SYS_FUTEX, &self.0, libc::FUTEX_WAKE_PRIVATE, 1) };
    }
}

/// A value for each thread, dropped when that thread ends.
pub struct PerThread<T>(c_uint, PhantomData<fn() -> T>);

impl<T: Default> PerThread<T> {
    pub fn new() -> Option<Self> {
        extern "C" fn release<T>(value: *mut c_void) {
            // SAFETY: only `with` sets the key, to a box.
            drop(unsafe { Box::from_raw(value.cast::<T>()) });
        }
        let mut key = 0;
        system::pthread_getspecific().zip(system::pthread_setspecific())?;
        (system::pthread_key_create()?(&mut key, release::<T>) == 0)
            .then_some(Self(key, PhantomData))
    }

    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        // SAFETY: the key is live, and its value is this thread's box, which outlasts the call.
        work(unsafe {
            let mut value = system::pthread_getspecific()?(self.0);
            if value.is_null() {
                value = Box::into_raw(Box::<T>::default()).cast();
                system::pthread_setspecific()?(self.0, value);
            }
            &*value.cast::<T>()
        })
    }
}
