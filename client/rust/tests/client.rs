//! What the client decides by itself. Calls to a server are tested with the server.

use pteron_client::{Client, DType, EValue, ErrorKind, Tensor};

#[test]
fn elements_become_little_endian_bytes_and_come_back() {
    let tensor = Tensor::new([2], vec![1i16, -2]).unwrap();
    assert_eq!(tensor.bytes()[..], [1, 0, 0xfe, 0xff]);
    assert_eq!(tensor.to_vec::<i16>().unwrap(), [1, -2]);

    let flags = Tensor::from_bytes(DType::Bool, [3], vec![0, 1, 7]).unwrap();
    assert_eq!(flags.to_vec::<bool>().unwrap(), [false, true, true]);

    let empty = Tensor::new([2, 0], Vec::<f32>::new()).unwrap();
    assert!(empty.to_vec::<f32>().unwrap().is_empty());
}

#[test]
fn a_tensor_that_makes_no_sense_fails_before_it_is_sent() {
    let matrix = || Tensor::new([1, 2], vec![0f32; 2]).unwrap();
    for (error, message) in [
        (
            Tensor::new([2, 3], vec![0f32; 5]).unwrap_err(),
            "float32[2, 3] takes 24 bytes, but the data has 20",
        ),
        (
            Tensor::new([1 << 40, 1 << 40], vec![0u8]).unwrap_err(),
            "the size of [1099511627776, 1099511627776] overflows",
        ),
        (
            matrix().with_dim_order([1, 1]).unwrap_err(),
            "dim order [1, 1] must name each of 2 axes once",
        ),
        (
            matrix().to_vec::<i32>().unwrap_err(),
            "the tensor holds float32, not int32",
        ),
        (
            EValue::Int(3).to_tensor().unwrap_err(),
            "Int(3) is not a tensor",
        ),
    ] {
        assert_eq!(
            (error.kind(), error.message()),
            (ErrorKind::InvalidInput, message)
        );
    }
}

#[tokio::test]
async fn a_port_where_nothing_listens_is_unavailable() {
    let reserved = tokio::net::TcpSocket::new_v4().unwrap();
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = reserved.local_addr().unwrap().to_string();

    let error = Client::connect(&address).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains(&address), "{error}");

    let error = Client::connect(format!("https://{address}")).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Unsupported);
}
