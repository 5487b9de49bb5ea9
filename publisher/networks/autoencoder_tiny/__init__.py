"""The tiny autoencoders TAESD and TAESDXL, which trade a VAE's detail for speed."""
