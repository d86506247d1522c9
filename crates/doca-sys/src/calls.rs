//! The functions, as tables of pointers.

use std::ffi::{c_char, c_int, c_void};

use crate::library::{Library, LoadError};
use crate::types::*;

/// Declares a table. `names` turns a field into the symbols that may stand for it.
macro_rules! calls {
    (
        $(#[$doc:meta])* $table:ident {
            $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
            $(optional fn $optional:ident($($optional_argument:ty),*) $(-> $optional_result:ty)?;)*
        }
    ) => {
        $(#[$doc])*
        #[allow(missing_docs)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $optional: Option<unsafe extern "C" fn($($optional_argument),*) $(-> $optional_result)?>,)*
        }

        impl $table {
            fn find(library: &Library, names: impl Fn(&str) -> Vec<String>) -> Result<Self, LoadError> {
                // SAFETY: each field's type is the C declaration of the function that it is named after.
                unsafe {
                    Ok(Self {
                        $($name: library.function(&names(stringify!($name)))?,)*
                        $($optional: library.function(&names(stringify!($optional))).ok(),)*
                    })
                }
            }
        }
    };
}

calls! {
    /// `doca_*`, from `libdoca_common`. The optional calls came after 2.5.
    CommonCalls {
        fn version_runtime() -> *const c_char;
        fn error_get_name(Status) -> *const c_char;

        fn devinfo_create_list(*mut *mut *mut DevInfo, *mut u32) -> Status;
        fn devinfo_destroy_list(*mut *mut DevInfo) -> Status;
        fn devinfo_get_pci_addr_str(*const DevInfo, *mut c_char) -> Status;
        fn dev_open(*mut DevInfo, *mut *mut Dev) -> Status;
        fn dev_close(*mut Dev) -> Status;

        fn mmap_create(*mut *mut Mmap) -> Status;
        fn mmap_add_dev(*mut Mmap, *mut Dev) -> Status;
        fn mmap_set_memrange(*mut Mmap, *mut c_void, usize) -> Status;
        fn mmap_set_permissions(*mut Mmap, u32) -> Status;
        fn mmap_start(*mut Mmap) -> Status;
        fn mmap_destroy(*mut Mmap) -> Status;

        fn buf_inventory_create(usize, *mut *mut BufInventory) -> Status;
        fn buf_inventory_start(*mut BufInventory) -> Status;
        fn buf_inventory_destroy(*mut BufInventory) -> Status;
        fn buf_inventory_buf_get_by_args(
            *mut BufInventory, *mut Mmap, *mut c_void, usize, *mut c_void, usize, *mut *mut Buf
        ) -> Status;
        fn buf_chain_list(*mut Buf, *mut Buf) -> Status;
        fn buf_dec_refcount(*mut Buf, *mut u16) -> Status;

        fn pe_create(*mut *mut Pe) -> Status;
        fn pe_connect_ctx(*mut Pe, *mut Ctx) -> Status;
        fn pe_progress(*mut Pe) -> u8;
        fn pe_get_notification_handle(*const Pe, *mut c_int) -> Status;
        fn pe_request_notification(*mut Pe) -> Status;
        fn pe_clear_notification(*mut Pe, c_int) -> Status;
        fn pe_destroy(*mut Pe) -> Status;

        fn ctx_set_user_data(*mut Ctx, Data) -> Status;
        fn ctx_start(*mut Ctx) -> Status;
        fn ctx_stop(*mut Ctx) -> Status;
        fn ctx_get_state(*const Ctx, *mut CtxState) -> Status;

        fn task_submit(*mut Task) -> Status;
        fn task_get_status(*const Task) -> Status;
        fn task_free(*mut Task);

        optional fn task_submit_ex(*mut Task, u32) -> Status;
        optional fn ctx_flush_tasks(*mut Ctx);
    }
}

calls! {
    /// `doca_aes_gcm_*`, from `libdoca_aes_gcm`.
    AesGcmCalls {
        fn create(*mut Dev, *mut *mut AesGcm) -> Status;
        fn as_ctx(*mut AesGcm) -> *mut Ctx;
        fn cap_get_max_num_tasks(*mut AesGcm, *mut u32) -> Status;
        fn key_create(*mut AesGcm, *const c_void, c_int, *mut *mut AesGcmKey) -> Status;
        fn key_destroy(*mut AesGcmKey) -> Status;
        fn destroy(*mut AesGcm) -> Status;
    }
}

calls! {
    /// `doca_aes_gcm_task_X_*` and `doca_aes_gcm_cap_task_X_*`, where X is `encrypt` or `decrypt`.
    TaskCalls {
        fn cap_is_supported(*const DevInfo) -> Status;
        fn cap_is_tag_128_supported(*const DevInfo) -> Status;
        fn cap_is_key_type_supported(*const DevInfo, c_int) -> Status;
        fn cap_get_max_iv_len(*const DevInfo, *mut u32) -> Status;
        fn cap_get_max_buf_size(*const DevInfo, *mut u64) -> Status;
        fn cap_get_max_list_buf_num_elem(*const DevInfo, *mut u32) -> Status;

        fn set_conf(*mut AesGcm, TaskCallback, TaskCallback, u32) -> Status;
        // Source, destination, key, IV, and the sizes of the IV, the tag and the associated data.
        fn alloc_init(
            *mut AesGcm, *const Buf, *mut Buf, *mut AesGcmKey, *const u8, u32, u32, u32, Data,
            *mut *mut AesGcmTask
        ) -> Status;
        fn as_task(*mut AesGcmTask) -> *mut Task;
    }
}

/// Every call, from libraries that stay loaded until the process ends.
pub struct Api {
    /// Devices, memory, progress and contexts.
    pub common: CommonCalls,
    /// Instances and keys.
    pub aes_gcm: AesGcmCalls,
    /// Tasks that encrypt.
    pub encrypt: TaskCalls,
    /// Tasks that decrypt.
    pub decrypt: TaskCalls,
}

impl Api {
    pub(crate) fn find(common: &Library, aes_gcm: &Library) -> Result<Self, LoadError> {
        let tasks = |direction: &str| {
            TaskCalls::find(aes_gcm, |field| match field.strip_prefix("cap_") {
                // 2.5 has the longer name.
                Some("get_max_iv_len") => ["len", "length"]
                    .map(|end| format!("doca_aes_gcm_cap_task_{direction}_get_max_iv_{end}"))
                    .into(),
                Some(query) => vec![format!("doca_aes_gcm_cap_task_{direction}_{query}")],
                None => vec![format!("doca_aes_gcm_task_{direction}_{field}")],
            })
        };
        Ok(Self {
            common: CommonCalls::find(common, |field| vec![format!("doca_{field}")])?,
            aes_gcm: AesGcmCalls::find(aes_gcm, |field| vec![format!("doca_aes_gcm_{field}")])?,
            encrypt: tasks("encrypt")?,
            decrypt: tasks("decrypt")?,
        })
    }
}
