use bytes::Bytes;

use crate::Lease;

/// Where a [`HybridBuffer`]'s bytes are valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coherence {
    HostOnly,
    DeviceOnly,
    Synchronized,
}

/// Bytes that live on a device as a `D`, on the host, or on both. They are copied only to where
/// they are not valid, and a copy that fails changes nothing.
pub struct HybridBuffer<D> {
    /// At least one of the two is there, and a stale copy is never kept.
    host: Option<(Bytes, Lease)>,
    device: Option<D>,
}

impl<D> HybridBuffer<D> {
    pub fn on_device(value: D) -> Self {
        let device = Some(value);
        Self { host: None, device }
    }

    pub fn coherence(&self) -> Coherence {
        match (&self.host, &self.device) {
            (None, _) => Coherence::DeviceOnly,
            (Some(_), None) => Coherence::HostOnly,
            (Some(_), Some(_)) => Coherence::Synchronized,
        }
    }

    pub fn device(&self) -> Option<&D> {
        self.device.as_ref()
    }

    /// The device's copy, to be written, so the host's is dropped.
    pub fn device_mut(&mut self) -> Option<&mut D> {
        let device = self.device.as_mut()?;
        self.host = None;
        Some(device)
    }

    /// Makes the bytes valid on the device.
    pub fn copy_to_device<E>(
        &mut self,
        upload: impl FnOnce(&[u8]) -> Result<D, E>,
    ) -> Result<(), E> {
        if let (Some((bytes, _)), None) = (&self.host, &self.device) {
            self.device = Some(upload(bytes)?);
        }
        Ok(())
    }

    /// Makes the bytes valid on the host, and frees the device's copy.
    pub fn move_to_host<E>(
        &mut self,
        download: impl FnOnce(&D) -> Result<(Bytes, Lease), E>,
    ) -> Result<(), E> {
        if let (None, Some(device)) = (&self.host, &self.device) {
            self.host = Some(download(device)?);
        }
        self.device = None;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Coherence::*;
    use super::*;
    use crate::{Account, MemoryKind};

    #[test]
    fn bytes_are_copied_only_to_where_they_are_not_valid() {
        let host = Account::standalone(10.into());
        let download = |value: &Vec<u8>| {
            let lease = host.reserve(MemoryKind::State, value.len().into());
            lease.map(|lease| (value.clone().into(), lease))
        };
        let upload = |bytes: &[u8]| Ok::<_, ()>(bytes.to_vec());
        let mut buffer = HybridBuffer::on_device(vec![1, 2]);

        buffer.copy_to_device(|_| Err("needless")).unwrap();
        buffer.move_to_host(download).unwrap();
        buffer.copy_to_device(|_| Err("no room")).unwrap_err();
        assert_eq!((buffer.coherence(), host.used().get()), (HostOnly, 2));

        buffer.copy_to_device(upload).unwrap();
        assert_eq!(buffer.coherence(), Synchronized);
        buffer.move_to_host(|_| Err("needless")).unwrap();
        buffer.copy_to_device(upload).unwrap();

        buffer.device_mut().unwrap().resize(11, 7);
        buffer.move_to_host(download).unwrap_err();
        assert_eq!((buffer.coherence(), host.used().get()), (DeviceOnly, 0));
        assert_eq!(buffer.device().unwrap()[..3], [1, 2, 7]);
    }
}
